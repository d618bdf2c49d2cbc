"""Methods against a baseline, over seeds: the arms, their runs, and the statistics."""
