"""One training run: its settings, its trainer, its folder, and prediction from it."""
