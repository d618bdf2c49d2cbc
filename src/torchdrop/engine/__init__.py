"""Runs methods on a model. Knows no method by name."""
