"""Runs methods on a model. The engine knows no method by name."""
