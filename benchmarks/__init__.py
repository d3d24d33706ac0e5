"""Measurements of speed, memory and learning. Run them from the checkout, as `python -m benchmarks.<name>`."""
