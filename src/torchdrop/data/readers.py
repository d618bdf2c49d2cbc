"""Picks the reader for a path. A new format is one function and one entry here."""

from __future__ import annotations

from collections.abc import Callable, Collection
from pathlib import Path

from torchdrop.data.delimited import read_delimited
from torchdrop.data.folders import read_folders
from torchdrop.data.jsonl import read_jsonl
from torchdrop.data.parquet import read_parquet
from torchdrop.data.table import Table
from torchdrop.errors import TorchdropError, suggest

_READERS: dict[str, Callable[[Path, Collection[str]], Table]] = {
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".tab": read_delimited,
    ".txt": read_delimited,
    ".jsonl": read_jsonl,
    ".ndjson": read_jsonl,
    ".json": read_jsonl,
    ".parquet": read_parquet,
}


def read_table(path: Path, expected: Collection[str] = ()) -> Table:
    """Read a file or folder. ``expected`` column names help to find a header."""
    try:
        if not path.exists():
            near = [entry.name for entry in path.parent.glob("*")]
            raise TorchdropError(f"{path} does not exist.{suggest(path.name, near)}")
        reader = read_folders if path.is_dir() else _READERS.get(path.suffix.lower())
        if reader is None:
            raise TorchdropError(
                f"{path} is not of a kind that can be read. Give a folder of class folders, "
                f"or a file that ends in {', '.join(_READERS)}."
            )
        table = reader(path, expected)
    except OSError as error:
        raise TorchdropError(f"{path} cannot be read: {error.strerror or error}.") from None
    if not len(table):
        raise TorchdropError(f"{path} has no rows of data.")
    return table
