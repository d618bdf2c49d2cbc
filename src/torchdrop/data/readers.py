"""Chooses the reader for a path. A new format is one module in `formats` and one line below."""

from __future__ import annotations

import gc
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from torchdrop.data import memory
from torchdrop.data.cells import SparseCells, by_row
from torchdrop.data.formats import (
    cifar,
    conll,
    delimited,
    excel,
    fasttext,
    folders,
    hub,
    jsonl,
    parallel,
    parquet,
    trec,
)
from torchdrop.data.reviewed import without_review_marks
from torchdrop.data.table import MAX_FIELD, Column, Table, clean
from torchdrop.errors import TorchdropError, suggest

Reader = Callable[[Path, Collection[str]], Table]
"""Takes a path and the column names that the caller expects, and returns the table."""

FORMATS: dict[tuple[str, ...] | Callable[[Path], bool], Reader] = {
    memory.is_held: memory.read_held,
    hub.is_hub_name: hub.read_hub,
    cifar.is_cifar_split: cifar.read_cifar,
    Path.is_dir: folders.read_class_folders,
    (".csv", ".tsv", ".tab", ".txt"): delimited.read_delimited,
    (".jsonl", ".ndjson", ".json"): jsonl.read_jsonl,
    excel.ENDINGS: excel.read_excel,
    (".parquet",): parquet.read_parquet,
    (".label",): trec.read_trec,
    conll.ENDINGS: conll.read_conll,
    fasttext.is_fasttext_file: fasttext.read_fasttext,
}
"""Maps file endings, or a test of the path, to a reader. The first entry that matches is used."""


def read_table(path: Path, expected: Collection[str] = (), reader: Reader | None = None) -> Table:
    """Read a file, a folder or a Hub data set.

    Args:
        path: What to read.
        expected: Column names that help to find the header.
        reader: Used in place of the reader that `FORMATS` gives.

    Returns:
        A table with at least one row.

    Raises:
        TorchdropError: If the path is missing, of an unknown format, damaged or empty.
    """
    with explain_os_errors(path), _garbage_collection_paused():
        reader = reader or find_reader(path)
        if reader is None:
            endings = [ending for key in FORMATS if isinstance(key, tuple) for ending in key]
            raise TorchdropError(
                f"{path} is not of a kind that can be read. Give a folder of class folders, "
                f"or a file that ends in {', '.join(endings)}. For parallel text, give the "
                "name without its ending, and pass --source and --target."
            )
        table = _split_translation_column(reader(path, expected))
    if not len(table) or not table.columns:
        raise TorchdropError(f"{path} has no rows of data.")
    for column in table.columns:
        for row, cell in by_row(column.cells):
            if isinstance(cell, str) and len(cell) > MAX_FIELD:
                raise TorchdropError(
                    f"{table.where(row)}: column {column.name!r} is over the limit of "
                    f"{MAX_FIELD:,} characters. Shorten it."
                )
    return without_review_marks(table, expected)


def read_pairs(path: Path, languages: Sequence[str]) -> Table:
    """Read translation data: parallel text, or else a table with a column for each language.

    Parallel text is named by either of its files, or by their name without the ending.
    Returns and raises as `read_table` does.
    """
    if stem := parallel.find_stem(path, languages):
        return read_table(stem, languages, parallel.read_parallel)
    is_no_file = hub.is_hub_name(path) or memory.is_held(path) or excel.split_sheet(path)[1]
    if path.is_dir() or not (path.exists() or is_no_file):
        near = sorted(f.name for f in (path.glob("*") if path.is_dir() else path.parent.glob("*")))
        raise TorchdropError(
            f"There is no table {path}, and no parallel text {path}.{languages[0]} and "
            f"{path}.{languages[1]}.{suggest(f'{path.name}.{languages[0]}', near)}"
        )
    return read_table(path, languages)


def find_reader(path: Path) -> Reader | None:
    """Return the reader for a path, or None for a file with an unknown ending.

    Raises:
        TorchdropError: If the path does not exist.
    """
    file, _ = excel.split_sheet(path)
    for key, reader in FORMATS.items():
        if key(path) if callable(key) else file_ending(file) in key and file.exists():
            return reader
    if file.exists():
        return None
    near = [entry.name for entry in file.parent.glob("*")]
    if sum(name.startswith(f"{file.name}.") for name in near) == 2:
        hint = " If it stands for parallel text, pass --source and --target."
    else:
        hint = suggest(file.name, near)
    raise TorchdropError(f"{file} does not exist.{hint}")


def is_delimited(path: Path) -> bool:
    """Return whether the path has the ending of a CSV or TSV file."""
    return any(
        reader is delimited.read_delimited and isinstance(key, tuple) and file_ending(path) in key
        for key, reader in FORMATS.items()
    )


def file_ending(path: Path) -> str:
    """Return the file's ending in lower case, ignoring a final ``.gz``."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def explain_os_errors(path: Path) -> Iterator[None]:
    """Turn an OSError into a TorchdropError that names the file."""
    try:
        yield
    except OSError as error:
        name = error.filename or path
        raise TorchdropError(f"{name} cannot be read: {error.strerror or error}.") from None


@contextmanager
def _garbage_collection_paused() -> Iterator[None]:
    """Pause the garbage collector, which slows large files down and finds no cycles in rows."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _split_translation_column(table: Table) -> Table:
    """Replace the Hub's ``translation`` column of objects by one column for each language."""
    columns = []
    for column in table.columns:
        filled = [cell for cell in column.cells if cell] if column.name == "translation" else []
        if not filled or not all(isinstance(cell, dict) for cell in filled):
            columns.append(column)
            continue
        languages: dict[str, dict[int, Any]] = {}
        for row, cell in by_row(column.cells):
            for language, text in (cell or {}).items():
                languages.setdefault(language, {})[row] = clean(text) if type(text) is str else text
        columns += [
            Column(name, SparseCells(found, len(table))) for name, found in languages.items()
        ]
    return replace(table, columns=columns)
