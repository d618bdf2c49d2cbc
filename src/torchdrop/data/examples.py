"""The labelled examples of one split, taken from a table."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torchdrop.data.columns import Roles
from torchdrop.data.images import Fingerprint, ImageSource, Stored, check_images
from torchdrop.data.rejected import rejected_rows
from torchdrop.data.table import Table, some_rows
from torchdrop.errors import TorchdropError


@dataclass(frozen=True)
class Examples:
    """The rows of one split."""

    path: Path
    inputs: list[tuple[Any, ...]]
    """One text, two texts, or one image."""
    targets: list[Any]
    """Class names, tuples of them, floats, translations, or tuples with each word's tag."""
    numbers: list[int]
    """Each row's number in its file."""
    hashes: list[Fingerprint] | None = None
    """The fingerprint of each row's image, where the inputs are images."""
    separator: str | None = None
    """Between the fields of its file, if that is a CSV or TSV file."""

    def __len__(self) -> int:
        return len(self.targets)

    def where(self, row: int) -> str:
        return f"{self.path}, row {self.numbers[row]}"

    def contents(self) -> Sequence[Any]:
        """Return a value for each row that is equal for rows with the same input."""
        return self.inputs if self.hashes is None else [one.digest for one in self.hashes]

    @staticmethod
    def joined(parts: Sequence[Examples]) -> Examples:
        """Return the rows of several splits as one, under the path of the first."""
        return replace(
            parts[0],
            inputs=[row for part in parts for row in part.inputs],
            targets=[target for part in parts for target in part.targets],
            numbers=[number for part in parts for number in part.numbers],
            hashes=parts[0].hashes and [one for part in parts for one in part.hashes or ()],
        )

    def select(self, rows: Sequence[int]) -> Examples:
        return replace(
            self,
            inputs=[self.inputs[i] for i in rows],
            targets=[self.targets[i] for i in rows],
            numbers=[self.numbers[i] for i in rows],
            hashes=self.hashes and [self.hashes[i] for i in rows],
        )


def take_examples(table: Table, roles: Roles, images: bool, notes: list[str]) -> Examples:
    """Keep the rows that have an input and a label, and note those that have not."""
    positions = (*roles.inputs, roles.label)
    columns = [table.columns[i] for i in positions]
    kinds = [(Stored, Path) if images else (str,)] * len(roles.inputs) + [(str, tuple)]
    inputs: list[tuple[Any, ...]] = []
    targets, numbers, skipped = [], [], []
    table.require_values(positions)
    rejected = rejected_rows(table, positions, notes)
    for row, cells in enumerate(zip(*(column.cells for column in columns), strict=True)):
        if row in rejected:
            continue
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
    examples = Examples(table.path, inputs, targets, numbers, separator=table.separator)
    if not images:
        return examples
    hashes = readable_images(table.path, [image for (image,) in inputs], examples.where, notes)
    return replace(examples.select(list(hashes)), hashes=list(hashes.values()))


def readable_images(
    path: Path, sources: Sequence[ImageSource], where: Callable[[int], str], notes: list[str]
) -> dict[int, Fingerprint]:
    """Return the fingerprint of each readable image, by its position, and note the other images."""
    hashes, first = {}, None
    for row, outcome in enumerate(check_images(sources, where)):
        if isinstance(outcome, Fingerprint):
            hashes[row] = outcome
        else:
            first = first or outcome
    if first is not None:
        found = f"{len(sources) - len(hashes):,} of {len(sources):,} images"
        if len(hashes) < len(sources) / 2:
            raise TorchdropError(f"{path}: {found} are unreadable. The first is {first}")
        notes.append(f"{path}: skipped {found} as unreadable, such as {first.summary}.")
    return hashes
