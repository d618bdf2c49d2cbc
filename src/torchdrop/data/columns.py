"""Decides which columns of a table are the inputs, and which is the label."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from torchdrop.data import names
from torchdrop.data.images import is_image_file
from torchdrop.data.numbers import is_number
from torchdrop.data.table import Column, Table, holds_images, name_key
from torchdrop.errors import TorchdropError

# "ticket_id", "Ticket No.", "ticketId" and "UUID", but not "paid".
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid|guid|key|no|nr|number|ref)\.?$)|[a-z]I[Dd]$|#$")
_DATE = re.compile(r"(\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4})([T ]\d\d?:.*)?")
_WORD = re.compile(r"[^\W\d_]|[\U0001f300-\U0001faff]")
# Codes and addresses, and what stands between the numbers of a date or a time.
_NO_WORD = re.compile(
    r"(?<![!-~])(?=[!-~]*(?:\d|\w@\w|://))[!-~]+|(?<=\d)[\u5e74\u6708\u65e5]|\b(?:[ap]m|utc|gmt"
    r"|(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}(?=\.?,? \d)"
    r"|(?:mon|tue|wed|thu|fri|sat|sun)[a-z]{0,6}(?=,))\b",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Roles:
    """The positions of the input columns and of the label column in one table."""

    inputs: tuple[int, ...]
    label: int


def choose_roles(table: Table, text: Sequence[str], label: str | None) -> Roles:
    """Return the columns that ``text`` and ``label`` name, inferring those that are not named.

    Raises:
        TorchdropError: If a column is missing or empty, or the choice is not clear.
    """
    if len(table.columns) < 2:
        raise TorchdropError(
            f"{table.path} has one column, and an input and a label are needed. Columns are "
            f"separated by commas, tabs, semicolons or bars. {table.listing()}"
        )
    inputs = tuple(table.find(name) for name in text)
    target = None if label is None else table.find(label)
    candidates = [
        i
        for i, column in enumerate(table.columns)
        if i not in (*inputs, target) and any(column.filled())
    ]
    for i, column in enumerate(table.columns):
        key = name_key(column.name)
        is_needed = (label is None and key in names.LABELS) or (not text and key in names.TEXTS)
        if (is_needed or i in (*inputs, target)) and not any(column.filled()):
            raise TorchdropError(f"Column {column.name!r} of {table.path} is empty in every row.")
    if target is None:
        target = _label_by_name(table, candidates)
    if not inputs:
        others = [i for i in candidates if i != target]
        inputs = _heading_and_body(table, others, target is not None) or infer_inputs(table, others)
    if target is None:
        rest = [
            i
            for i in candidates
            if i not in inputs and name_key(table.columns[i].name) not in names.IDS
        ]
        rest = [i for i in rest if len(rest) == 1 or not _is_id(table.columns[i])]
        if len(rest) > 1 and not table.has_header:  # as in CoLA, beside a source and a mark
            rest = [i for i in rest if set(_sample(table.columns[i])) == {"0", "1"}]
        elif len(rest) > 1:
            rest = [i for i in rest if _could_be_label(table.columns[i])]
            rest = [i for i in rest if _varies(table.columns[i])] or rest
        if len(rest) != 1:
            raise _unclear(table, "the label", "--label COL")
        target = rest[0]
    if len({*inputs, target}) <= len(inputs):
        raise TorchdropError("--text and --label must each name a different column.")
    return Roles(inputs, target)


def match_roles(table: Table, train: Table, roles: Roles) -> Roles:
    """Return the training file's columns in another split, found by name or else by position.

    Raises:
        TorchdropError: If that split lacks one of them.
    """
    if table.has_header and train.has_header:
        keys = [name_key(column.name) for column in table.columns]
        if keys == [name_key(column.name) for column in train.columns]:
            return roles
        if table.path.is_dir() or train.path.is_dir():
            return choose_roles(table, (), None)
        *inputs, label = (table.find(train.columns[i].name) for i in (*roles.inputs, roles.label))
        return Roles(tuple(inputs), label)
    if len(table.columns) != len(train.columns):
        raise TorchdropError(
            f"{table.path} has {len(table.columns)} columns and {train.path} has "
            f"{len(train.columns)}. Without a header in both, their columns must be the same."
        )
    return roles


def with_image_files(table: Table, inputs: Sequence[int]) -> Table:
    """Return the table with paths in its input column, if that column names image files.

    Relative paths start from the table's folder.

    Raises:
        TorchdropError: If none of the sampled files exists.
    """
    column, folder = table.columns[inputs[0]], table.path.parent
    sample = [cell.replace("\\", "/") for cell in _sample(column)]
    named = [cell for cell in sample if is_image_file(Path(cell))]
    if len(inputs) > 1 or len(named) <= 0.9 * len(sample):
        return table
    if not any(os.path.isfile(folder / cell) for cell in named):  # noqa: PTH113 (never raises)
        raise TorchdropError(
            f"Column {column.name!r} of {table.path} names images, but {folder / named[0]} does "
            "not exist. Give each path in full, or from the folder of that file."
        )
    cells = [folder / c.replace("\\", "/") if isinstance(c, str) else c for c in column.cells]
    columns = list(table.columns)
    columns[inputs[0]] = replace(column, cells=cells)
    return replace(table, columns=columns)


def _label_by_name(table: Table, candidates: list[int]) -> int | None:
    keys = {i: name_key(table.columns[i].name) for i in candidates}
    for matches in (
        [i for i in candidates if keys[i] in names.LABELS],
        [i for i in candidates if keys[i] == "accept" and "answer" in keys.values()],  # Prodigy's
        [
            i
            for i in candidates
            if keys[i] in names.CLASSES + names.TARGETS or table.columns[i].class_names
        ],
    ):
        if len(matches) > 1:
            raise _unclear(table, "the label", "--label COL")
        if matches:
            return matches[0]
    return None


def _heading_and_body(table: Table, candidates: list[int], has_label: bool) -> tuple[int, ...]:
    """Return two columns such as subject and body, if the table has them beside its label."""
    headings, bodies = (
        [i for i in candidates if name_key(table.columns[i].name) in kind]
        for kind in (names.HEADINGS, names.BODIES)
    )
    if len(headings) != 1 or len(bodies) != 1 or not _is_prose(table.columns[bodies[0]]):
        return ()
    # A subject can also be the label, as "history" is. A heading is words, and seldom repeats.
    heading = table.columns[headings[0]]
    is_free = has_label or (len(candidates) > 2 and _distinct_share(heading) > 0.3)
    is_words = any(not is_number(cell) for cell in _sample(heading))
    return (*headings, *bodies) if is_free and is_words else ()


def infer_inputs(table: Table, candidates: list[int]) -> tuple[int, ...]:
    """Return the input columns among the positions in ``candidates``.

    Raises:
        TorchdropError: If the choice is not clear.
    """
    images = tuple(i for i in candidates if holds_images(table.columns[i]))
    if len(images) == 1:
        return images
    keys = [name_key(table.columns[i].name) for i in candidates]
    for wanted in (*names.PAIRS, *((name,) for name in names.TEXTS)):
        if all(keys.count(name) == 1 for name in wanted):
            return tuple(candidates[keys.index(name)] for name in wanted)
    prose = tuple(i for i in candidates if _is_prose(table.columns[i]))
    if len(prose) == 2 == len(table.columns):  # one of the two has to be the label
        prose = tuple(i for i in prose if _distinct_share(table.columns[i]) > 0.9)
    if 1 <= len(prose) < len(table.columns):
        return prose
    words = tuple(
        i
        for i in candidates
        if name_key(table.columns[i].name) not in names.IDS
        and not all(map(is_number, _sample(table.columns[i])))
        and (len(candidates) == 1 or _distinct_share(table.columns[i]) > 0.5)
    )
    if len(words) > 1:
        words = tuple(i for i in words if not _identifies_rows(table.columns[i]))
    if len(words) != 1:
        raise _unclear(table, "the text", "--text COL (once for each)")
    return words


def holds_words(column: Column) -> bool:
    """Return whether a column is made of words, and not of ids, numbers, dates or addresses."""
    sample = _sample(column)
    if _ID_NAME.search(column.name.strip()) and not _is_prose(column):
        return False
    if len(sample) > 1 and " " not in sample[0]:  # it may be a header that was not known as one
        sample = sample[1:]
    wordless = sum(not _WORD.search(_NO_WORD.sub(" ", cell)) for cell in sample)
    return not sample or wordless < 0.8 * len(sample)


def is_named_as_text(column: Column) -> bool:
    return name_key(column.name) in (*names.INPUTS, *names.HEADINGS, *names.BODIES)


def _varies(column: Column) -> bool:
    first = next(column.filled(), None)
    return any(cell != first for cell in column.filled())


def _sample(column: Column) -> list[str]:
    """Return about 1,000 texts from all through the column, which may be sorted by label."""
    texts = [cell for cell in column.filled() if isinstance(cell, str)]
    return texts[:: max(1, len(texts) // 1000)]


def _distinct_share(column: Column) -> float:
    sample = _sample(column)
    return len(set(sample)) / max(1, len(sample))


def _is_prose(column: Column) -> bool:
    sample = _sample(column)
    # Chinese, Japanese and Thai put no spaces between words.
    words = sum(len(cell.split()) + sum(c >= "\u0e00" for c in cell[:40]) / 2 for cell in sample)
    return words >= 3 * len(sample) and _distinct_share(column) > 0.3


def _is_id(column: Column) -> bool:
    return (
        len(column.cells) > 10
        and _distinct_share(column) > 0.9
        and all(cell.isdecimal() for cell in _sample(column))
    )


def _identifies_rows(column: Column) -> bool:
    """Return whether a column holds dates, or is mostly distinct and is named or made like ids."""
    sample = _sample(column)
    if sample and all(map(_DATE.fullmatch, sample)):
        return True
    are_codes = all(
        " " not in cell and re.search(r"[\d@]", cell) and not is_number(cell) for cell in sample
    )
    is_named_so = _ID_NAME.search(column.name.strip()) is not None
    return _distinct_share(column) > 0.5 and (is_named_so or are_codes)


def _could_be_label(column: Column) -> bool:
    """Return whether a column holds amounts, lists, or a few values that repeat."""
    sample = _sample(column)
    if not sample:
        return True
    if _identifies_rows(column):
        return False
    # A few rows cannot show that a label repeats.
    return len(sample) <= 10 or _distinct_share(column) <= 0.9 or all(map(is_number, sample))


def _unclear(table: Table, what: str, flag: str) -> TorchdropError:
    return TorchdropError(
        f"It is not clear which column of {table.path} is {what}: pass {flag}. {table.listing()}"
    )
