"""A table of scores as text, with its method and seed columns found."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from torchdrop.data.readers import read_table
from torchdrop.data.table import name_key
from torchdrop.errors import TorchdropError
from torchdrop.study.comparison.score_tables.words import METHODS, SEEDS


class Sheet:
    """Columns are given by position. ``method`` is None in a wide table."""

    def __init__(self, path: Path, metric: str | None) -> None:
        self.path = path
        self.table = read_table(path, (*METHODS, *SEEDS, *([metric] if metric else ())))
        self.notes = list(self.table.notes)
        self.names = [column.name for column in self.table.columns]
        self.keys = [name_key(name) for name in self.names]
        self.method, seed = self.find(METHODS), self.find(SEEDS)
        if seed is None:
            raise self.lacks("seed column")
        self.seed = seed

    def text(self, row: int, column: int) -> str:
        cell = self.table.columns[column].cells[row]
        return "" if cell is None else str(cell)

    def filled(self, rows: Sequence[int], column: int) -> list[str]:
        """Return the column's cells in these rows, without the empty ones."""
        return [text for row in rows if (text := self.text(row, column))]

    def find(self, wanted: Sequence[str]) -> int | None:
        """Return the column that has the first of these keys that any has."""
        key = next((key for key in wanted if key in self.keys), None)
        if key is not None and (count := self.keys.count(key)) > 1:
            raise TorchdropError(f"{self.path} has {count} columns named {key!r}. Keep one.")
        return None if key is None else self.keys.index(key)

    def note(self, text: str) -> None:
        if (note := f"{self.path}: {text}") not in self.notes:
            self.notes.append(note)

    def error_in(self, row: int, text: str) -> TorchdropError:
        return TorchdropError(f"{self.table.where(row)}: {text}")

    def lacks(self, what: str) -> TorchdropError:
        return TorchdropError(
            f"{self.path} has no {what}. Give the columns method, seed and score; or a seed column "
            f"and a column for each method. {self.table.listing()}"
        )


def check_spec_is_whole(where: str, cell: str, following: str = "") -> None:
    """Refuse a spec that was cut into two cells at its comma."""
    if "=" in cell and ":" in cell and re.match(r"\w+\s*=", following):
        raise TorchdropError(
            f"{where}: {following!r} looks like the rest of {cell!r}. Put quotes around a spec "
            'that holds commas: "moredrop:p=0.1,alpha=1".'
        )
