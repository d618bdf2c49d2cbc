"""Reads a table with a sentence in each row, and finds its columns of words and of tags."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from torchdrop.data.formats.conll import TAG, TAG_NAMES, WORD_NAMES, holds_conll, read_conll
from torchdrop.data.formats.delimited import read_delimited
from torchdrop.data.formats.jsonl import read_jsonl
from torchdrop.data.readers import (
    explain_os_errors,
    file_ending,
    find_reader,
    is_delimited,
    read_table,
)
from torchdrop.data.table import Column, Table, name_key
from torchdrop.errors import TorchdropError
from torchdrop.tasks.tokens import layouts
from torchdrop.tasks.tokens.tags import with_prefixes

_SAMPLE_ROWS = 200


def is_text_file(path: Path) -> bool:
    """Return whether a path is no JSON, Parquet or the like, so that it may be a CoNLL file."""
    with explain_os_errors(path):
        return find_reader(path) in (None, read_delimited, read_conll)


def is_conll(path: Path) -> bool:
    """Return whether a file's ending or its content shows that it is a CoNLL file."""
    with explain_os_errors(path):
        return is_text_file(path) and (find_reader(path) is read_conll or holds_conll(path))


def read_sentences(path: Path, named: Collection[str] = ()) -> Table:
    """Read a CoNLL file or a table, in which the user has ``named`` some columns."""
    if is_text_file(path):
        return _as_table(path, named) or read_table(path, named, read_conll)
    if find_reader(path) is read_jsonl:
        return read_table(path, named, partial(read_jsonl, lists=(*WORD_NAMES, *named), trim=False))
    return read_table(path, named)


def _as_table(path: Path, named: Collection[str]) -> Table | None:
    """Return a CSV or TSV file as a table, unless it is CoNLL under such an ending."""
    if not is_delimited(path):
        return None
    looks_like_conll = holds_conll(path)
    try:
        table = read_table(path, named)
    except TorchdropError:
        if looks_like_conll or file_ending(path) != ".csv":
            return None
        raise
    if len(table.columns) < 2:
        return None
    has_sentences = any(layouts.holds_sentences(column) for column in table.columns)
    if has_sentences and layouts.holds_entities(table, None):
        return table
    if table.separator != "\t":
        return None if looks_like_conll and not layouts.holds_entities(table, None) else table
    # Without empty lines, a file of tabs needs a column that numbers its sentences.
    has_gaps = any(b > a + 1 for a, b in pairwise(table.numbers))
    return None if has_gaps or not table.has_header else table


def find_word_column(table: Table, tags: int | None = None) -> int | None:
    """Return the column of words by its name, or else the first list that holds something else."""
    lists = [i for i in _list_columns(table) if i != tags]
    named = _by_name(table, lists, (*WORD_NAMES, "text", "sentence"))
    if named is not None:
        return named
    columns = ((i, table.columns[i]) for i in lists)
    return next((i for i, c in columns if not _holds_tags(c) and not _holds_numbers(c)), None)


def choose_columns(
    table: Table, text: str | None, label: str | None, as_written: bool
) -> tuple[Table, int, int]:
    """Return the table with a sentence a row, and the positions of its words and of its tags.

    Raises:
        TorchdropError: If a column is missing, or the choice is not clear.
    """
    table, words = (
        (table, None)
        if table.has_word_rows
        else layouts.as_sentences(table, text, label, as_written)
    )
    tags = None if label is None else table.find(label)
    if words is None:
        words = find_word_column(table, tags) if text is None else table.find(text)
    if tags is None:
        tags = _find_tag_column(table, [i for i in _list_columns(table) if i != words])
    if words is None or tags is None:
        raise TorchdropError(
            f"It is not clear which columns of {table.path} are the words and their tags. Give a "
            "CoNLL file with a word, a tab or a space, and a tag on each line, or a table with "
            "two lists, or a text and its spans, in each row. --text and --label name the columns. "
            + table.listing()
        )
    if words == tags:
        raise TorchdropError("--text and --label must each name a different column.")
    return table, words, tags


def _find_tag_column(table: Table, candidates: list[int]) -> int | None:
    if (named := _by_name(table, candidates, TAG_NAMES)) is not None:
        return named
    if len(candidates) == 1:
        return candidates[0]
    tagged = [i for i in candidates if _holds_tags(table.columns[i])]
    if not tagged:
        return None
    # CoNLL-2003 has chunks before its entities. GermEval, which numbers its words, has nested
    # entities after them.
    return tagged[0] if _holds_numbers(table.columns[0]) else tagged[-1]


def _list_columns(table: Table) -> list[int]:
    return [i for i, column in enumerate(table.columns) if any(_sample(column))]


def _by_name(table: Table, candidates: list[int], names: Sequence[str]) -> int | None:
    keys = {name_key(table.columns[i].name): i for i in candidates}
    return next((keys[name] for name in names if name in keys), None)


def _sample(column: Column) -> list[Any]:
    """Return the texts in the lists of some rows from all through the column."""
    cells = column.cells[:: max(1, len(column.cells) // _SAMPLE_ROWS)]
    return [item for c in cells if isinstance(c, list) for item in c if isinstance(item, str)]


def _holds_tags(column: Column) -> bool:
    sample = _sample(column)
    usual = with_prefixes(Counter(sample))
    return sum(bool(TAG.fullmatch(usual.get(item, item))) for item in sample) > len(sample) / 2


def _holds_numbers(column: Column) -> bool:
    sample = _sample(column)
    return bool(sample) and all(map(str.isdecimal, sample))
