"""Reads multi-label targets: lists, names in one cell, or a column of 0 and 1 for each class."""

from __future__ import annotations

import csv
import json
import re
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from torchdrop.data.cells import by_row
from torchdrop.data.numbers import is_number
from torchdrop.data.table import Column, Table, clean
from torchdrop.errors import TorchdropError

SEPARATORS = "|;,"
"""A name may hold a comma, so commas separate only where nothing else does."""
OTHER_SEPARATORS = (
    "#",
    "\n",
    "\t",
    "/",
    "+",
    "&",
    "::",
    ":",
    "~",
    "^",
    "\u3001",
    "\uff0c",
    "\uff1b",
    " ",
)
"""These are often part of a name, so they separate only where the user says so."""
_YES = re.compile(r"(?i)1([.,]0+)?|true|yes|y|x")
_NO = re.compile(r"(?i)0([.,]0+)?|false|no|n|")
_QUOTED = re.compile(r"""'([^']*)'|"([^"]*)\"""")
_CHOICES = re.compile(r'\{\s*"choices"\s*:\s*(\[.*\])\s*\}', re.DOTALL)
"""Label Studio's cell for a row with several labels."""
_OBJECT = re.compile(r"""\{\s*(["']).*?\1\s*:""")
_Lists = list[list[str] | None]


def holds_lists(column: Column) -> bool:
    """Return whether any cell of the column is a list, or Label Studio's choices."""
    cells = (cell for _, cell in by_row(column.cells))
    return any(isinstance(c, list) or (isinstance(c, dict) and "choices" in c) for c in cells)


def join_flags(
    table: Table, names: Sequence[str], as_written: bool, declared: Sequence[str] = ()
) -> Table:
    """Replace the named columns of 0 and 1 by one last column that lists those with a 1.

    ``declared`` gives the classes' names, where they are to differ from the columns'.

    Raises:
        TorchdropError: If a column is missing, is named twice, or holds another value.
    """
    positions = [table.find(name) for name in names]
    if len(set(positions)) < len(positions):
        raise TorchdropError("Each --label must name a different column.")
    table.require_values(positions)
    classes = list(declared) or [table.columns[i].name for i in positions]
    tags: list[list[str]] = [[] for _ in range(len(table))]
    for name, position in zip(classes, positions, strict=True):
        for row, cell in enumerate(table.columns[position].cells):
            if _YES.fullmatch(str(cell or "")):
                tags[row].append(name)
            elif not _NO.fullmatch(str(cell or "")):
                raise TorchdropError(
                    f"{table.where(row)}: column {name!r} holds {cell!r}. With --label given "
                    "more than once, each of those columns must hold 0 or 1."
                )
    # Where "no" is written out, a row with nothing in it has not been labelled.
    flags = list(zip(*(table.columns[i].cells for i in positions), strict=True))
    says_no = not as_written and any(c and _NO.fullmatch(str(c)) for row in flags for c in row)
    cells = [
        None if says_no and not any(row) else own for row, own in zip(flags, tags, strict=True)
    ]
    # The others keep their positions, which --text may give.
    columns = [
        Column("", [None] * len(table)) if i in positions else column
        for i, column in enumerate(table.columns)
    ]
    width = len(columns)
    widths = table.widths and [w + 1 if w >= width else w for w in table.widths]
    joined = Column(", ".join(classes), cells, classes)
    return replace(table, columns=[*columns, joined], widths=widths)


def split_tags(splits: Sequence[tuple[Table, int]], separator: str | None = None) -> list[Table]:
    """Return the splits' tables, with a tuple of class names in each label cell.

    Each split is given as its table and the position of its label column. ``separator`` is the
    user's choice of what joins the names in a cell.

    Raises:
        TorchdropError: If a cell holds something other than labels, or the separator is unclear.
    """
    labels = [table.columns[position] for table, position in splits]
    separator = {r"\n": "\n", r"\t": "\t"}.get(separator or "", separator)
    marks = [separator] * len(splits) if separator else _separators(labels)
    listed = [_lists(*split, mark) for split, mark in zip(splits, marks, strict=True)]
    if not separator:
        _refuse_other_separator(splits)
        _refuse_two_separators(splits, listed)
    tables = []
    for (table, position), lists, is_vector in zip(
        splits, listed, _are_vectors(labels, listed), strict=True
    ):
        if is_vector:
            lists = [
                row and [str(i) for i, x in enumerate(row) if _YES.fullmatch(x)] for row in lists
            ]
        cells = [None if items is None else _names(items) for items in lists]
        columns = list(table.columns)
        columns[position] = replace(columns[position], cells=cells)
        tables.append(replace(table, columns=columns))
    return tables


def _separators(labels: Sequence[Column]) -> list[str]:
    """Return the separator between class names for each split.

    All splits share one, unless a split's own separator gives more of the others' class names.
    """
    texts = [{cell for cell in column.cells if isinstance(cell, str)} for column in labels]
    own = [
        next((m for m in SEPARATORS[:-1] if any(m in text for text in some)), ",") for some in texts
    ]
    shared = min(own, key=SEPARATORS.index)
    known = {
        name
        for column, mark in zip(labels, own, strict=True)
        for cell in column.cells
        if mark == shared or isinstance(cell, list)
        for name in _names(_as_list(cell, mark) or [])
    }

    def recognised(some: set[str], mark: str) -> int:
        return sum(known.issuperset(_names(_as_list(text, mark) or [])) for text in some)

    return [
        mark if recognised(some, mark) > recognised(some, shared) else shared
        for some, mark in zip(texts, own, strict=True)
    ]


def _refuse_other_separator(splits: Sequence[tuple[Table, int]]) -> None:
    """Ask about a mark whose parts act as labels."""
    texts: dict[str, tuple[Table, int]] = {}
    for table, position in splits:
        for row, cell in enumerate(table.columns[position].cells):
            if isinstance(cell, str):
                texts.setdefault(cell, (table, row))
    if any(mark in text for text in texts for mark in (*SEPARATORS, "[", "{")):
        return
    for mark in OTHER_SEPARATORS:
        for text in joins_labels(texts, mark):
            table, row = texts[text]
            shown = repr(mark) if mark.isprintable() else f"${mark!r}"
            raise TorchdropError(
                f"{table.where(row)}: {text[:60]!r} could be one label or several. If {mark!r} "
                f"separates labels, pass --label-separator {shown}. If it does not, pass "
                "--label-separator '|'."
            )


def _refuse_two_separators(splits: Sequence[tuple[Table, int]], listed: Sequence[_Lists]) -> None:
    """Ask about a name such as ``a; b``, in a file where ``|`` joins the labels a and b."""
    places: dict[str, tuple[Table, int]] = {}
    for (table, position), lists in zip(splits, listed, strict=True):
        for row, (cell, items) in enumerate(zip(table.columns[position].cells, lists, strict=True)):
            for name in _names(items or []) if isinstance(cell, str) else ():
                places.setdefault(name, (table, row))
    for mark in SEPARATORS:
        for name in joins_labels(places, mark):
            table, row = places[name]
            raise TorchdropError(
                f"{table.where(row)}: {name[:60]!r} joins labels with {mark!r}, and other rows use "
                "another mark. Use one throughout. If this is one label, pass --label-separator."
            )


def joins_labels(texts: Collection[str], mark: str) -> list[str]:
    """Return the texts whose parts act as labels: each occurs alone, or both first and later."""
    joined = {t: [part.strip() for part in t.split(mark)] for t in texts if mark in t}
    later = {part for parts in joined.values() for part in parts[1:]}
    free = {*texts} | (later & {parts[0] for parts in joined.values()})
    return [text for text, parts in joined.items() if free.issuperset(parts)]


def _lists(table: Table, position: int, separator: str) -> _Lists:
    column = table.columns[position]
    lists = [_as_list(cell, separator) for cell in column.cells]
    for row, items in enumerate(lists):
        if items is not None and not all(isinstance(item, str) for item in items):
            raise TorchdropError(
                f"{table.where(row)}: column {column.name!r} should hold a list of labels, "
                f"not {repr(column.cells[row])[:40]}."
            )
    return lists


def _are_vectors(labels: Sequence[Column], listed: Sequence[_Lists]) -> list[bool]:
    """Return for each split whether its lists are vectors of 0 and 1, and not lists of classes.

    A list of classes never repeats a value. A split with only [0, 1] and [1, 0] could be either,
    and follows the other splits.
    """
    filled = [[items for items in lists if items is not None] for lists in listed]
    fits = [
        not c.class_names and _are_binary_vectors(f) for c, f in zip(labels, filled, strict=True)
    ]
    all_fit = all(fits) and _are_binary_vectors([items for lists in filled for items in lists])
    return [
        fit and (all_fit or any(len(set(items)) < len(items) for items in lists))
        for fit, lists in zip(fits, filled, strict=True)
    ]


def _as_list(cell: Any, separator: str) -> list[Any] | None:
    if cell is None or isinstance(cell, list):
        return cell
    if isinstance(cell, dict) and isinstance(cell.get("choices"), list):
        return cell["choices"]
    if not isinstance(cell, str):
        return [cell]
    if choices := _CHOICES.fullmatch(cell):
        try:
            return list(json.loads(choices[1]))
        except ValueError:
            return [{}]
    if _OBJECT.match(cell):  # refused, as it is in JSON Lines
        return [{}]
    ends = cell[:1] + cell[-1:]
    if ends == "{}" and cell[1] != "'":  # a database's array, which quotes only some of its names
        return next(csv.reader([cell[1:-1].replace("\n", " ")], skipinitialspace=True), [])
    if ends in ("[]", "{}") or cell.startswith(("('", '("')):
        # A list, set or tuple, as pandas writes one into a CSV.
        quoted = [single or double for single, double in _QUOTED.findall(cell)]
        words = cell[1:-1].replace(",", " ").split()
        # NumPy separates numbers by spaces, but a name may hold one.
        are_values = all(is_number(w) or w in ("True", "False") for w in words)
        return quoted or (words if are_values else cell[1:-1].split(separator))
    return cell.split(separator)


def _are_binary_vectors(lists: list[list[str]]) -> bool:
    """Return whether the lists are equally long and hold only 0 and 1, as [0, 1, 1] does."""
    values = {item for items in lists for item in items}
    return (
        len({len(items) for items in lists}) == 1
        and all(_YES.fullmatch(value) or _NO.fullmatch(value) for value in values)
        and len(lists[0]) > 1
    )


def _names(items: list[Any]) -> tuple[str, ...]:
    names = (clean(unicodedata.normalize("NFC", item)) for item in items if isinstance(item, str))
    return tuple(sorted({name for name in names if name}))
