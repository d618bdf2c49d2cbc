"""Checks that no method is lost in silence, for what the structure of a model cannot show."""
