"""Reads the file of ``--unlabelled``, and checks that the method can learn from it."""

from __future__ import annotations

import warnings
from dataclasses import replace
from pathlib import Path

import torchdrop as td
from torchdrop.data import names
from torchdrop.data.corpus import Corpus
from torchdrop.data.examples import Examples, readable_images
from torchdrop.data.numbers import is_number
from torchdrop.data.table import Table, name_key, some_rows
from torchdrop.errors import TorchdropError, TorchdropWarning
from torchdrop.settings import Settings
from torchdrop.tasks.registry import task_of


def uses_unlabelled(spec: str) -> bool:
    """Return whether a spec has a method that learns from rows without labels."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", TorchdropWarning)  # applying it warns again
        return any(isinstance(method, td.Consistency) for method in td.parse(spec))


def check_method(settings: Settings) -> None:
    """Refuse ``--unlabelled`` without a method that uses the rows, and the reverse."""
    is_needed = uses_unlabelled(settings.method)
    if is_needed and settings.unlabelled is None:
        raise TorchdropError(
            f"--method {settings.method} learns from rows without labels. Pass them as "
            "--unlabelled PATH, or choose another method."
        )
    if settings.unlabelled is not None and not is_needed:
        raise TorchdropError(
            f"--method {settings.method} would not use the rows of --unlabelled. Choose a method "
            "with consistency, such as unidrop+consistency, or leave --unlabelled out."
        )


def with_unlabelled(corpus: Corpus, path: Path) -> Corpus:
    """Return the corpus with the rows of ``path`` as its unlabelled rows.

    Raises:
        TorchdropError: If the file cannot be read, or lacks the training file's input columns.
    """
    task, train = task_of(corpus), corpus.splits["train"]
    try:
        table, positions = task.read_unlabelled(path, corpus.input_columns, ())
        if train.hashes is None:
            _check_columns(table, positions, corpus.input_columns)
    except TorchdropError as error:
        wanted = " and ".join(map(repr, corpus.input_columns))
        raise TorchdropError(
            f"--unlabelled needs inputs like those in column {wanted} of {train.path}. {error}"
        ) from None
    notes = list(table.notes)
    cells = zip(*(table.columns[i].cells for i in positions), strict=True)
    inputs = {row: tuple(c or "" for c in some) for row, some in enumerate(cells) if any(some)}
    if not inputs:
        raise TorchdropError(f"--unlabelled {path} has no row with an input.")
    if empty := [number for row, number in enumerate(table.numbers) if row not in inputs]:
        notes.append(f"{path}: skipped {len(empty):,} empty row(s) ({some_rows(empty)}).")
    if train.hashes is None:
        inputs = task.arrange_inputs(table, inputs, notes)
    numbers = [table.numbers[row] for row in inputs]
    rows = Examples(table.path, list(inputs.values()), [None] * len(inputs), numbers)
    if train.hashes is not None:
        hashes = readable_images(rows.path, [image for (image,) in rows.inputs], rows.where, notes)
        rows = replace(rows.select(list(hashes)), hashes=list(hashes.values()))
    return replace(corpus, unlabelled=rows, notes=[*corpus.notes, *notes])


def _check_columns(table: Table, positions: tuple[int, ...], trained: list[str]) -> None:
    """Refuse a guess at the input. Unlike a prediction, training would not show a wrong one."""
    columns = [table.columns[i] for i in positions]
    both_have_headers = table.has_header and not all(map(str.isdecimal, trained))
    keys = [name_key(column.name) for column in columns]
    is_guess = keys != list(map(name_key, trained)) and not set(keys) <= set(names.INPUTS)
    if both_have_headers and is_guess and len(table.columns) > 1:
        raise TorchdropError(
            f"{table.path} lacks that column. Name its input the same. {table.listing()}"
        )
    filled = [cell for cell in columns[0].cells if cell]
    numbers = sum(isinstance(cell, str) and is_number(cell) for cell in filled)
    if len(table.columns) == 1 and numbers > len(filled) / 2:
        raise TorchdropError(f"{table.path} holds numbers, and no texts.")
