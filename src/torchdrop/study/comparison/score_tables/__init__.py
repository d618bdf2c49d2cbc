"""Reads tables of scores from the user's own training code. ``reading`` is the entry."""
