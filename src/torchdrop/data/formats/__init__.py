"""One module for each file format. `torchdrop.data.readers.FORMATS` says which reads a path.

Three modules are shared by several formats: `text` (bytes to text), `grid` (rows of cells to a
table) and `arrow` (Arrow data to a table).
"""
