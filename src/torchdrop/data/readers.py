"""Picks the reader for a path. A new format is one function and one entry here."""

from __future__ import annotations

import gc
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from torchdrop.data.formats import excel
from torchdrop.data.formats.cifar import cifar_files, read_cifar
from torchdrop.data.formats.delimited import read_delimited
from torchdrop.data.formats.folders import read_folders
from torchdrop.data.formats.hub import is_hub_name, read_hub
from torchdrop.data.formats.jsonl import read_jsonl
from torchdrop.data.formats.parallel import language_file, read_parallel
from torchdrop.data.formats.parquet import read_parquet
from torchdrop.data.formats.trec import read_trec
from torchdrop.data.limits import MAX_FIELD
from torchdrop.data.table import Column, Table, clean
from torchdrop.errors import TorchdropError, suggest

Reader = Callable[[Path, Collection[str]], Table]
_READERS: dict[str, Reader] = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt"), read_delimited),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), read_jsonl),
    **dict.fromkeys(excel.SUFFIXES, excel.read_excel),
    ".parquet": read_parquet,
    ".label": read_trec,
}


def read_table(path: Path, expected: Collection[str] = (), reader: Reader | None = None) -> Table:
    """Read a file, a folder or a Hub data set. ``expected`` column names help to find a header."""
    with reading(path), _uncollected():
        reader = reader or find_reader(path)
        if reader is None:
            raise TorchdropError(
                f"{path} is not of a kind that can be read. Give a folder of class folders, "
                f"or a file that ends in {', '.join(_READERS)}. For parallel text, give the "
                "name without its ending, and pass --source and --target."
            )
        table = _flattened(reader(path, expected))
    if not len(table):
        raise TorchdropError(f"{path} has no rows of data.")
    for column in table.columns:
        for row, cell in enumerate(column.cells):
            if isinstance(cell, str) and len(cell) > MAX_FIELD:
                raise TorchdropError(
                    f"{table.where(row)}: column {column.name!r} is over the limit of "
                    f"{MAX_FIELD:,} characters. Shorten it."
                )
    return table


def read_pairs(path: Path, languages: Sequence[str]) -> Table:
    """Read parallel text, given its name without the ending or either file, or else a table."""
    name = path.name.removesuffix(".gz").removesuffix(".xml")
    for language in languages:
        if name.endswith(f".{language}") and path.is_file():
            path = path.with_name(name.removesuffix(f".{language}"))
            return read_table(path, languages, read_parallel)
    if any(language_file(path, language) for language in languages):
        return read_table(path, languages, read_parallel)
    if path.is_dir() or not (path.exists() or is_hub_name(path) or excel.split_sheet(path)[1]):
        near = sorted(f.name for f in (path.glob("*") if path.is_dir() else path.parent.glob("*")))
        raise TorchdropError(
            f"There is no table {path}, and no parallel text {path}.{languages[0]} and "
            f"{path}.{languages[1]}.{suggest(f'{path.name}.{languages[0]}', near)}"
        )
    return read_table(path, languages)


def find_reader(path: Path) -> Reader | None:
    if is_hub_name(path):
        return read_hub
    if cifar_files(path):
        return read_cifar
    file, _ = excel.split_sheet(path)
    if not file.exists():
        near = [entry.name for entry in file.parent.glob("*")]
        if sum(name.startswith(f"{file.name}.") for name in near) == 2:
            hint = " If it stands for parallel text, pass --source and --target."
        else:
            hint = suggest(file.name, near)
        raise TorchdropError(f"{file} does not exist.{hint}")
    return read_folders if file.is_dir() else _READERS.get(format_of(file))


def is_delimited(path: Path) -> bool:
    return _READERS.get(format_of(path)) is read_delimited


def format_of(path: Path) -> str:
    """The file's ending, less any ``.gz``."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        name = error.filename or path
        raise TorchdropError(f"{name} cannot be read: {error.strerror or error}.") from None


@contextmanager
def _uncollected() -> Iterator[None]:
    """Rows hold no cycles, and Python's search for some makes large files slower by the row."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _flattened(table: Table) -> Table:
    """The Hub keeps both sides of a translation in one column of objects."""
    columns = []
    for column in table.columns:
        filled = [cell for cell in column.cells if cell] if column.name == "translation" else []
        if not filled or not all(isinstance(cell, dict) for cell in filled):
            columns.append(column)
            continue
        for language in dict.fromkeys(key for cell in filled for key in cell):
            texts = [(cell or {}).get(language) for cell in column.cells]
            columns.append(Column(language, [clean(t) if isinstance(t, str) else t for t in texts]))
    return replace(table, columns=columns)
