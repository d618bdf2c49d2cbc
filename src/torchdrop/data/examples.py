"""The labelled examples of one split, taken from a table."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torchdrop.data.columns import Roles
from torchdrop.data.table import Table, some_rows
from torchdrop.errors import TorchdropError


@dataclass(frozen=True)
class Examples:
    path: Path
    inputs: list[tuple[Any, ...]]
    """One text, two texts, or one image (its bytes or its path)."""
    targets: list[Any]
    """Class names, or floats."""
    numbers: list[int]

    def __len__(self) -> int:
        return len(self.targets)

    def where(self, row: int) -> str:
        return f"{self.path}, row {self.numbers[row]}"

    def select(self, rows: Sequence[int]) -> Examples:
        return replace(
            self,
            inputs=[self.inputs[i] for i in rows],
            targets=[self.targets[i] for i in rows],
            numbers=[self.numbers[i] for i in rows],
        )


def take_examples(table: Table, roles: Roles, images: bool, notes: list[str]) -> Examples:
    """Keep the rows that have an input and a label, and note those that have not."""
    positions = (*roles.inputs, roles.label)
    columns = [table.columns[i] for i in positions]
    kinds = [(bytes, Path) if images else (str,)] * len(roles.inputs) + [(str,)]
    inputs, targets, numbers, skipped = [], [], [], []
    for row, cells in enumerate(zip(*(column.cells for column in columns), strict=True)):
        if table.widths and table.widths[row] <= max(positions):
            raise TorchdropError(
                f"{table.where(row)}: it ends after {table.widths[row]} of {len(table.columns)} "
                "fields. Add what is missing, or put quotes around a text that holds a line break."
            )
        for column, cell, kind in zip(columns, cells, kinds, strict=True):
            if cell is not None and not isinstance(cell, kind):
                wanted = "one text or number" if str in kind else "an image"
                raise TorchdropError(
                    f"{table.where(row)}: column {column.name!r} should hold {wanted}, "
                    f"not {repr(cell)[:40]}."
                )
        if cells[-1] is None or not any(cells[:-1]):
            skipped.append(table.numbers[row])
            continue
        inputs.append(tuple(cell or "" for cell in cells[:-1]))
        targets.append(cells[-1])
        numbers.append(table.numbers[row])
    if not targets:
        raise TorchdropError(
            f"{table.path} has no row with both {columns[0].name!r} and {columns[-1].name!r}."
        )
    if skipped:
        notes.append(
            f"{table.path}: skipped {len(skipped):,} row(s) with an empty input or label "
            f"({some_rows(skipped)})."
        )
    return Examples(table.path, inputs, targets, numbers)
