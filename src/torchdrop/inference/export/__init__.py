"""Exports a model to ONNX, with all that is needed to run it without torch."""
