"""One module for each file format. `torchdrop.data.readers` says which one reads a path."""
