"""The learners that all agents share, and the pure pieces that they are made of."""
