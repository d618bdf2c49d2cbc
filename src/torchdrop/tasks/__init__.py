"""For each kind of input: its model, its batches, its defaults and its metrics. Internal."""
