"""Noises: what is dropped, and where. One file a method."""
