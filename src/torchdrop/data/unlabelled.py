"""Reads the input of `predict`, which need not have labels."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from torchdrop.data.columns import holds_words, infer_inputs, is_named_as_text, with_image_files
from torchdrop.data.formats import folders, lines
from torchdrop.data.formats.delimited import read_delimited
from torchdrop.data.formats.parallel import language_file
from torchdrop.data.images import is_image_file
from torchdrop.data.readers import Reader, explain_os_errors, file_ending, find_reader, read_table
from torchdrop.data.table import Table, holds_images, name_key
from torchdrop.errors import TorchdropError


def read_unlabelled(
    path: Path, trained: Sequence[str], images: bool, text: Sequence[str] = ()
) -> tuple[Table, tuple[int, ...]]:
    """Read the rows to predict for, and find the model's input among the columns.

    Args:
        path: Any table, a file with one text a line, an image, or a folder of images or texts.
        trained: The names of the input columns in the training file.
        images: Whether the model reads images.
        text: The input columns that the user named with ``--text``.

    Returns:
        The table, and the positions of its input columns.

    Raises:
        TorchdropError: If the path cannot be read, or lacks the kind of input that the model reads.
    """
    if text and len(text) != len(trained):
        raise TorchdropError(
            f"The model reads {len(trained)} column(s) a row, and --text names {len(text)}."
        )
    with explain_os_errors(path):
        if not path.exists():  # it may name parallel text
            path = language_file(path, trained[0]) or path
        reader = _choose_reader(path, images, len(trained) == 1)
    table = read_table(path, [*text, *trained], reader)
    positions = tuple(map(table.find, text)) or _find_inputs(table, trained)
    table.require_values(positions)
    table = with_image_files(table, positions)
    if len(positions) != len(trained) or holds_images(table.columns[positions[0]]) != images:
        reads = "images" if images else "one text" if len(trained) == 1 else f"{len(trained)} texts"
        raise TorchdropError(
            f"The model reads {reads} a row, which {path} does not seem to hold. "
            f"Name the input with --text. {table.listing()}"
        )
    if not (text or images):
        _require_texts(table, positions, trained)
    text_columns = [] if images else [table.columns[i] for i in positions]
    for column in text_columns:
        for row, cell in enumerate(column.cells):
            if not isinstance(cell, str | None):
                raise TorchdropError(
                    f"{table.where(row)}: column {column.name!r} should hold one text, "
                    f"not {repr(cell)[:40]}."
                )
    return table, positions


def _require_texts(table: Table, positions: Sequence[int], trained: Sequence[str]) -> None:
    """Refuse columns that were chosen for want of better, and hold no texts."""
    for column in (table.columns[i] for i in positions):
        # The readers of lines call their one column "text" themselves.
        is_alone = len(table.columns) == 1
        is_named = table.has_header and name_key(column.name) in map(name_key, trained)
        if (is_named and not is_alone) or table.path.is_dir():
            continue
        others = [other for other in table.columns if is_named_as_text(other)]
        if others and column not in others and not any(any(c.filled()) for c in others):
            raise TorchdropError(
                f"Column {others[0].name!r} of {table.path} is empty in every row. If another "
                f"holds the texts, name it with --text. {table.listing()}"
            )
        if not holds_words(column):
            raise TorchdropError(
                f"{table.path} has no column of texts: {column.name!r} holds values such as "
                f"{str(column.cells[-1] or next(column.filled(), ''))[:40]!r}. If that is what the "
                f"model should read, pass --text {shlex.quote(column.name)}. {table.listing()}"
            )


def _choose_reader(path: Path, images: bool, one_input: bool) -> Reader | None:
    """Return training's reader for the path, or one that accepts inputs without labels."""
    if path.is_dir() or (is_image_file(path) and path.exists()):
        return folders.read_images if images or not path.is_dir() else folders.read_text_files
    reader = find_reader(path)
    if one_input and reader is None and not images:
        return lines.read_plain_lines
    if reader is read_delimited and one_input:
        return partial(lines.read_table_or_lines, is_txt=file_ending(path) == ".txt")
    if reader is read_delimited:
        return partial(read_delimited, labelled=False)
    return reader


def _find_inputs(table: Table, trained: Sequence[str]) -> tuple[int, ...]:
    """Return the input columns: those with the training file's names, or else inferred ones."""
    if len(table.columns) == len(trained) == 1:
        return (0,)
    keys = [name_key(column.name) for column in table.columns]
    if table.has_header and all(name_key(name) in keys for name in trained):
        return tuple(map(table.find, trained))
    filled = [i for i, column in enumerate(table.columns) if any(column.filled())]
    found = tuple(filled) if len(filled) == len(trained) else infer_inputs(table, filled)
    if not table.has_header and set(trained) <= set(map(str, found)):
        found = tuple(map(int, trained))  # the run may have taken one of two, or another order
    chosen = " and ".join(repr(table.columns[i].name) for i in found)
    table.notes.append(f"{table.path}: took the input from column {chosen}. --text names another.")
    return found
