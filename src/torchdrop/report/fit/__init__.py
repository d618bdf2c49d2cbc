"""The report of ``torchdrop fit``, for the terminal and as a page, from ``result.json`` alone."""
