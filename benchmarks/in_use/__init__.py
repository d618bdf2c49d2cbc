"""Measures what is done with a fitted model: review, novelty, long texts and serving."""
