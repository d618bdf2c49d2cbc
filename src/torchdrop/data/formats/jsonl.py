"""Reads JSON: one object a line, an array of objects, or one object that holds a table."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from torchdrop.data import names
from torchdrop.data.cells import Number, Records, SparseCells
from torchdrop.data.formats import label_studio
from torchdrop.data.formats.text import read_text
from torchdrop.data.table import Column, Table, clean, name_key
from torchdrop.errors import TorchdropError

_BETWEEN_VALUES = re.compile(r"[\s,\ufeff\x1e]*")


def read_jsonl(
    path: Path, expected: Collection[str], lists: Collection[str] = (), trim: bool = True
) -> Table:
    """Read each object as a row, and each key as a column.

    Args:
        lists: Keys whose cells are lists, so that a lone object with such a list is one row.
        trim: Whether to clean each text. Without it, every character keeps its position.

    Raises:
        TorchdropError: If the JSON is invalid, or a row is not an object.
    """
    notes: list[str] = []
    numbers: list[int] = []
    records: list[dict[str, Any]] = []
    spellings: dict[str, str] = {}
    present: dict[str, dict[int, Any]] = {}
    text = read_text(path, notes)
    values = list(_values(path, text))
    is_one_object = len(values) == 1 and not text.lstrip().startswith("[")
    holds_rows = is_one_object and not _has_flat_list(values[0][1], lists)
    holds_rows = holds_rows and not label_studio.is_task(values[0][1])
    if holds_rows and (inner := _rows_within(path, values[0][1], expected)) is not None:
        values = list(enumerate(inner, 1))
    flat = label_studio.flattened([record for _, record in values])
    for (number, _), record in zip(values, flat, strict=True):
        if not isinstance(record, dict):
            raise TorchdropError(
                f'{path}, row {number}: expected an object such as {{"text": ..., "label": ...}}.'
            )
        cells = {
            spellings.setdefault(name_key(name), name.strip()): _cell(value, trim)
            for name, value in record.items()
        }
        if len(cells) < len(record):
            raise TorchdropError(
                f"{path}, row {number}: two of its keys differ only in case or spacing: "
                f"{', '.join(map(repr, record))}. Rename one."
            )
        for name, cell in cells.items():
            present.setdefault(name, {})[len(records)] = cell
        numbers.append(number)
        records.append(record)
    columns = [_column(name, cells, len(records)) for name, cells in present.items()]
    return Table(path, columns, numbers, notes=notes, as_written=partial(_as_written, records))


def _column(name: str, present: dict[int, Any], rows: int) -> Column:
    is_whole = len(present) == rows
    return Column(name, list(present.values()) if is_whole else SparseCells(present, rows))


def _as_written(records: list[dict[str, Any]]) -> list[Column]:
    present: dict[str, dict[int, Any]] = {}
    for row, record in enumerate(records):
        for name, value in record.items():
            present.setdefault(name, {})[row] = Records(value) if isinstance(value, list) else value
    return [_column(name, cells, len(records)) for name, cells in present.items()]


def _has_flat_list(whole: Any, keys: Collection[str]) -> bool:
    """Return whether an object has a list of texts under one of these keys."""
    wanted = set(map(name_key, keys))
    return isinstance(whole, dict) and any(
        name_key(key) in wanted
        and isinstance(value, list)
        and all(isinstance(v, str) for v in value)
        for key, value in whole.items()
    )


def _rows_within(path: Path, whole: Any, expected: Collection[str]) -> list[Any] | None:
    """Return the rows in a file that is one object, or None if that object is itself a row."""
    if not isinstance(whole, dict) or not whole:
        return None
    lists = {key: value for key, value in whole.items() if isinstance(value, list)}
    if {"columns", "data"} <= lists.keys() and all(isinstance(r, list) for r in lists["data"]):
        return [dict(zip(map(str, lists["columns"]), row, strict=False)) for row in lists["data"]]
    tables = [rows for rows in lists.values() if rows and all(isinstance(r, dict) for r in rows)]
    if len(tables) == 1:
        return None if _is_a_row(path, whole, tables[0], expected) else tables[0]
    if len(lists) == len(whole) and len(set(map(len, lists.values()))) == 1:
        return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
    if "translation" in whole or not all(isinstance(value, dict) for value in whole.values()):
        return None
    if not all(key.isdecimal() for column in whole.values() for key in column):
        return list(whole.values())
    rows: dict[str, dict[str, Any]] = {}
    for name, column in whole.items():
        for key, value in column.items():
            rows.setdefault(key, {})[name] = value
    return list(rows.values())


def _is_a_row(
    path: Path, whole: dict[str, Any], inner: list[Any], expected: Collection[str]
) -> bool:
    """Return whether the input is in the object itself, and not in its list of objects."""
    wanted = {*names.INPUTS, *map(name_key, expected)} - {*names.LABELS, *names.IDS}
    outside = wanted & {name_key(key) for key, value in whole.items() if isinstance(value, str)}
    inside = wanted & {name_key(key) for row in inner for key in row}
    if both := outside & inside:
        raise TorchdropError(
            f"{path}, row 1: both the object and those in its list have {min(both)!r}, so either "
            "could be the rows. Save the rows as an array: [{...}, {...}]."
        )
    return bool(outside) and not inside


def _values(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """Yield each top-level value, or each object of a top-level array, with its line number."""
    # Numbers stay as they were written: only the task says whether 1.10 is a name or a number.
    decoder = json.JSONDecoder(
        parse_int=Number, parse_float=Number, parse_constant=float, strict=False
    )
    text = re.sub(r"(?s)\A(\s*)\[(\s*\{.*)\]\s*\Z", r"\1\2", text)
    number, counted, at = 1, 0, 0
    while (gap := _BETWEEN_VALUES.match(text, at)) and gap.end() < len(text):
        number, counted = number + text.count("\n", counted, gap.end()), gap.end()
        try:
            value, at = decoder.raw_decode(text, gap.end())
        except (json.JSONDecodeError, RecursionError) as error:
            cause = getattr(error, "msg", "nested too deeply")
            raise TorchdropError(f"{path}, row {number}: not valid JSON ({cause}).") from None
        yield number, value


def _cell(value: Any, trim: bool) -> Any:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):  # NaN or infinite
        return None
    if isinstance(value, list):
        return [item if isinstance(item, list) else _cell(item, trim) for item in value]
    if isinstance(value, Number):
        return str(value)
    if isinstance(value, str):
        # Half an emoji, left by a text cut short, is valid JSON but crashes tokenizers.
        text = value if value.isascii() else value.encode("utf-8", "replace").decode()
        return clean(text.replace("\r\n", "\n")) if trim else text
    return value
