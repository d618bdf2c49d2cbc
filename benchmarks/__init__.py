"""Whole training steps, timed against each other in one run. See __main__.py."""
