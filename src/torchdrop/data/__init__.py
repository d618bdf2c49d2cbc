"""Reads the user's files as examples. Internal, and importable without torch or transformers."""
