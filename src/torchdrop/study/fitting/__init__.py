"""``torchdrop fit``: the best model that a few labelled rows and a time budget allow."""
