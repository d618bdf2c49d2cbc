"""Uses a finished run: predicts, evaluates, reviews labels and exports."""
