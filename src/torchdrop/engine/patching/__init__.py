"""Temporary changes to a model for one forward pass, and the random masks that passes draw."""
