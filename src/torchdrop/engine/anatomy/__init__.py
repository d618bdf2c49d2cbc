"""Finds the parts of a model: layers, attention, the head and its own noise."""
