"""Defines `Table`, which every reader returns."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torchdrop.data.cells import by_row
from torchdrop.data.images import ImageSource
from torchdrop.errors import TorchdropError, suggest

MAX_FIELD = 10_000_000
"""The most characters in one cell. A longer one means that the file is broken."""
MAX_PADDING = 100_000_000
"""The most empty cells that are added to short rows, to make them as long as the longest."""
_MOST_LISTED = 60


@dataclass(frozen=True)
class Column:
    """A named column. Each cell is a text, an image, a list or a dict, or None when empty."""

    name: str
    cells: Sequence[Any]
    class_names: list[str] | None = None

    def filled(self) -> Iterator[Any]:
        """Yield the cells that are not empty."""
        return (cell for _, cell in by_row(self.cells) if cell)


@dataclass(frozen=True)
class Table:
    """Named columns of equal length, with the place in the file that each row came from."""

    path: Path
    columns: list[Column]
    numbers: Sequence[int]
    """Each row's number as a spreadsheet shows it, or its line in a file that is no table."""
    has_header: bool = True
    widths: Sequence[int] | None = None
    """How many fields each row had, in formats where a row can end early."""
    notes: list[str] = field(default_factory=list)
    left_out: int = 0
    """How many rows were skipped as titles and notes."""
    as_written: Callable[[], list[Column]] | None = None
    """Returns the columns with the file's own values, where reading changed them."""
    separator: str | None = None
    """Between the fields of a CSV or TSV file."""
    unsaved: dict[int, int] = field(default_factory=dict)
    """For a column's position, the number of its first row whose formula has no saved value."""
    extent: range | None = None
    """The numbers of all rows below the header, if the empty ones among them were left out."""
    has_word_rows: bool = False
    """Whether each row joins several of the file's, which have a word each."""

    def __len__(self) -> int:
        return len(self.numbers)

    def where(self, row: int) -> str:
        """Return the file and row number of a row, for a message."""
        return f"{self.path}, row {self.numbers[row]}"

    def require_values(self, positions: Iterable[int]) -> None:
        """Refuse columns with a formula that has never been calculated."""
        for i in positions:
            if i in self.unsaved:
                raise TorchdropError(
                    f"{self.path}, row {self.unsaved[i]}: column {self.columns[i].name!r} holds a "
                    "formula with no saved value. Open the workbook in Excel or LibreOffice, and "
                    "save it."
                )

    def find(self, wanted: str) -> int:
        """Return the position of a column given by name, or by position from 0.

        Raises:
            TorchdropError: If no column has that name, or several do.
        """
        names = [column.name for column in self.columns]
        for same in (str.strip, name_key):
            matches = [i for i, name in enumerate(names) if same(name) == same(wanted)]
            if len(matches) == 1:
                return matches[0]
            if matches:
                raise TorchdropError(
                    f"{self.path} has {len(matches)} columns named {wanted!r}. "
                    f"Give a position instead. {self.listing()}"
                )
        if wanted.isdecimal() and int(wanted) < len(names):
            return int(wanted)
        raise TorchdropError(
            f"{self.path} has no column {wanted!r}.{suggest(wanted, names)} {self.listing()}"
        )

    def listing(self) -> str:
        """Return a sentence that lists the columns, for a message."""
        shown, rest = enumerate(self.columns[:_MOST_LISTED]), len(self.columns) - _MOST_LISTED
        more = f", and {rest:,} more" if rest > 0 else ""
        if self.has_header:
            names = ", ".join(f"{i} {column.name[:80]!r}" for i, column in shown)
            return f"Its columns are: {names}{more}."
        cells = ", ".join(f"{i} {str(column.cells[0] or '')[:30]!r}" for i, column in shown)
        return f"It has no header, and its columns start with: {cells}{more}."


def holds_images(column: Column) -> bool:
    """Return whether the column's first filled cell is an image."""
    return isinstance(next(column.filled(), None), ImageSource)


def check_padding(path: Path, widths: Sequence[int]) -> None:
    """Refuse rows whose lengths differ so much that a table of them would be mostly empty."""
    if (padding := max(widths, default=0) * len(widths) - sum(widths)) > MAX_PADDING:
        raise TorchdropError(
            f"{path}: its longest row has {max(widths):,} fields, which leaves {padding:,} cells "
            f"empty in the others. The limit is {MAX_PADDING:,}. Delete the columns you can spare."
        )


def name_key(name: str) -> str:
    """Return a column name in the form for comparing: no case, spaces, hyphens or underscores."""
    return re.sub(r"[\s_\-\ufeff\u200b]+", "", name).casefold()


def clean(cell: str) -> str | None:
    """Return a cell with plain spaces and nothing invisible around it, or None if it is empty."""
    return cell.replace("\xa0", " ").strip().strip("\ufeff\u200b\x00").strip() or None


def some_rows(numbers: Sequence[int]) -> str:
    """Return the first few row numbers as text, such as "rows 3, 8"."""
    shown = ", ".join(map(str, numbers[:5])) + (", ..." if len(numbers) > 5 else "")
    return f"row {shown}" if len(numbers) == 1 else f"rows {shown}"
