"""The kinds of cell that keep what a file held, so that `predict` can give it back unchanged."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple


class Number(str):
    """A JSON number, in the digits that it was written with."""

    __slots__ = ()


class SheetValue(NamedTuple):
    """A workbook's number, date, boolean or error, with its text and its number format."""

    text: str
    value: Any
    number_format: str
    is_error: bool = False


class Records(list[Any]):
    """A list that is written as JSON in every format, even if it is empty or holds only texts."""


@dataclass(frozen=True)
class SparseCells(Sequence[Any]):
    """The cells of a column that some rows lack. Those read as None, and take no memory."""

    present: dict[int, Any]
    length: int

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Any]:
        return map(self.present.get, range(self.length))

    def __getitem__(self, at: Any) -> Any:
        rows = range(self.length)[at]
        return (
            list(map(self.present.get, rows)) if isinstance(at, slice) else self.present.get(rows)
        )


def by_row(cells: Sequence[Any]) -> Iterable[tuple[int, Any]]:
    """Return each cell with its position, leaving out those that a sparse column lacks."""
    return cells.present.items() if isinstance(cells, SparseCells) else enumerate(cells)
