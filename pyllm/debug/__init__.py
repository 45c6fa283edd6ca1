"""Recording, comparing and timing what a model computes."""
