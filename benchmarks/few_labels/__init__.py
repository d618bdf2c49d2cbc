"""Compares ``torchdrop fit`` with its peers on the same encoder, rows, cores and time."""
