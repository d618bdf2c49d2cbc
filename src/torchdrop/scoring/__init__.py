"""Scores of a model's answers: metrics, intervals and calibration. It knows no task."""
