"""JSON Lines files. An array of objects, or objects over several lines, read the same."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from torchdrop.data.decoding import read_text
from torchdrop.data.table import Column, Table, clean, name_key
from torchdrop.errors import TorchdropError

_BETWEEN = re.compile(r"[\s,\ufeff\x1e]*")


def read_jsonl(path: Path, expected: Collection[str]) -> Table:
    notes: list[str] = []
    numbers, records = [], []
    spellings: dict[str, str] = {}
    for number, record in _values(path, read_text(path, notes)):
        if not isinstance(record, dict):
            raise TorchdropError(
                f'{path}, row {number}: expected an object such as {{"text": ..., "label": ...}}.'
            )
        cells = {
            spellings.setdefault(name_key(name), name.strip()): _cell(value)
            for name, value in record.items()
        }
        if len(cells) < len(record):
            raise TorchdropError(
                f"{path}, row {number}: two of its keys differ only in case or spacing: "
                f"{', '.join(map(repr, record))}. Rename one."
            )
        if cells:
            numbers.append(number)
            records.append(cells)
    columns = [Column(name, [row.get(name) for row in records]) for name in spellings.values()]
    return Table(path, columns, numbers, notes=notes)


def _values(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    # Numbers stay as they were written: only the task says whether 1.10 is a name or a number.
    decoder = json.JSONDecoder(
        parse_int=str, parse_float=str, parse_constant=lambda _: None, strict=False
    )
    text = re.sub(r"(?s)\A(\s*)\[(\s*\{.*)\]\s*\Z", r"\1\2", text)
    number, counted, at = 1, 0, 0
    while (gap := _BETWEEN.match(text, at)) and gap.end() < len(text):
        number, counted = number + text.count("\n", counted, gap.end()), gap.end()
        try:
            value, at = decoder.raw_decode(text, gap.end())
        except (json.JSONDecodeError, RecursionError) as error:
            cause = getattr(error, "msg", "nested too deeply")
            raise TorchdropError(f"{path}, row {number}: not valid JSON ({cause}).") from None
        yield number, value


def _cell(value: Any) -> Any:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str):
        # Half an emoji, left by a text cut short, is valid JSON but crashes tokenizers.
        return clean(value.encode("utf-8", "replace").decode().replace("\r\n", "\n"))
    return value
