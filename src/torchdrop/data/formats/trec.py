"""Reads TREC's question files, in which a line is ``COARSE:fine``, a space and the question."""

from __future__ import annotations

import re
from collections.abc import Collection
from pathlib import Path

from torchdrop.data.formats.text import read_text
from torchdrop.data.table import Column, Table, clean
from torchdrop.errors import TorchdropError

_LINE = re.compile(r"(([^\s:]+):\S+)(.*)")


def read_trec(path: Path, expected: Collection[str]) -> Table:
    """Read the columns ``label`` (the coarse class), ``fine`` and ``text``.

    Raises:
        TorchdropError: If a line does not start with a label.
    """
    notes: list[str] = []
    numbers, matches = [], []
    for number, line in enumerate(read_text(path, notes).split("\n"), 1):
        if (text := clean(line)) is None:
            continue
        if (match := _LINE.match(text)) is None:
            raise TorchdropError(
                f"{path}, row {number}: expected a label and a question, as in "
                f"'NUM:dist How far is it ?', not {text[:40]!r}."
            )
        numbers.append(number)
        matches.append(match)
    groups = {"label": 2, "fine": 1, "text": 3}
    columns = [Column(name, [clean(match[i]) for match in matches]) for name, i in groups.items()]
    return Table(path, columns, numbers, notes=notes)
