"""One store of raw steps, and the ways of sampling from it."""
