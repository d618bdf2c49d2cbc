"""Reads Parquet files."""

from __future__ import annotations

import mmap
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

from torchdrop.data.formats.arrow import from_arrow, is_image_type
from torchdrop.data.table import Table
from torchdrop.errors import TorchdropError


def read_parquet(path: Path, expected: Collection[str]) -> Table:
    """Read a Parquet file. Its images stay on disk.

    Raises:
        TorchdropError: If the file is damaged.
    """
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            table = (
                _memory_mapped(file)
                if any(map(is_image_type, file.schema_arrow.types))
                else file.read()
            )
        return from_arrow(path, table)
    except (pa.ArrowException, UnicodeDecodeError) as error:
        raise TorchdropError(f"{path} is not a readable Parquet file: {error}") from None


def _memory_mapped(file: Any) -> Any:
    """Unpack the file into a temporary one and map that, since Parquet cannot be read by row."""
    import pyarrow as pa

    with tempfile.TemporaryFile() as unpacked:
        with pa.ipc.new_stream(unpacked, file.schema_arrow) as writer:
            for batch in file.iter_batches(batch_size=64, use_threads=False):
                writer.write_batch(batch)
        unpacked.flush()
        view = mmap.mmap(unpacked.fileno(), 0, access=mmap.ACCESS_READ)
    return pa.ipc.open_stream(pa.py_buffer(view)).read_all()
