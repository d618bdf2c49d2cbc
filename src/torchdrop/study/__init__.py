"""Training runs, from settings to a run folder. Internal."""
