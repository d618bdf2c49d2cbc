"""Reads texts to find entities in, so that offsets count the characters that the user wrote."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from torchdrop.data import names
from torchdrop.data.table import Table, name_key
from torchdrop.data.unlabelled import read_unlabelled
from torchdrop.tasks.tokens import layouts
from torchdrop.tasks.tokens.columns import find_word_column, is_conll, is_text_file, read_sentences
from torchdrop.tasks.tokens.reading import list_at


def read_texts(path: Path, trained: str, text: Sequence[str]) -> tuple[Table, int]:
    """Return a table, and the position of its column of texts or of lists of words.

    Args:
        trained: The name of the column of words in the training file.
        text: The columns that the user named with ``--text``.

    Raises:
        TorchdropError: If the path cannot be read, or holds neither texts nor lists of words.
    """
    name = "text" if trained.isdecimal() else trained
    if len(text) > 1 or path.is_dir() or (is_text_file(path) and not is_conll(path)):
        table, (position,) = read_unlabelled(path, [name], False, text)
        if path.is_dir():
            return table, position
        return layouts.with_words_as_lists(_with_outer_spaces(table, position), position), position
    table = read_sentences(path, [*text, name])
    found = table.find(text[0]) if text else _find_input(table, name)
    if found is None:
        inferred, (found,) = read_unlabelled(path, [name], False)
        table = replace(table, notes=inferred.notes)
    table = layouts.with_words_as_lists(table, found)
    column = table.columns[found]
    if not all(isinstance(cell, str | None) for cell in column.cells):
        for row in range(len(table)):
            list_at(table, column, row)
    return table, found


def _find_input(table: Table, trained: str) -> int | None:
    """Return the training file's column, or else one named for texts, or else that of words."""
    keys = {name_key(column.name): i for i, column in enumerate(table.columns)}
    wanted = [name_key(trained), *names.TEXTS]
    return next((keys[name] for name in wanted if name in keys), find_word_column(table))


def _with_outer_spaces(table: Table, position: int) -> Table:
    """Give the texts of a text file back the spaces that its reader removed."""
    if table.as_written is None:
        return table
    column, columns = table.columns[position], list(table.columns)
    written = table.as_written()[position].cells
    cells = [cell and text for cell, text in zip(column.cells, written, strict=True)]
    columns[position] = replace(column, cells=cells)
    return replace(table, columns=columns)
