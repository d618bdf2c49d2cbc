"""Sizes far beyond real data. Past them the file is broken, and going on would exhaust memory."""

MAX_FIELD = 10_000_000
"""Characters in one cell, line or text file."""
MAX_CLASSES = 100_000
MAX_PIXELS = 150_000_000
