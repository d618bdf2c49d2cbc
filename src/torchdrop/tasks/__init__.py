"""The tasks. Each folder holds one kind: its reading, model, defaults, metrics and predictor."""
