"""Ways to see what the methods do to a model."""
