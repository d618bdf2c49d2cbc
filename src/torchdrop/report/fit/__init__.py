"""The reports of ``torchdrop fit`` and ``evaluate``, for the terminal and as a page."""
