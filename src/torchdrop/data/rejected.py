"""Finds the rows that an annotator turned down, in the export of a labelling tool."""

from __future__ import annotations

from collections.abc import Collection

from torchdrop.data.table import Table, name_key, some_rows
from torchdrop.errors import TorchdropError

_VERDICTS = {
    "answer": ({"accept"}, {"reject", "ignore"}),  # Prodigy
    "wascancelled": ({"false", "0"}, {"true", "1"}),  # Label Studio
}
"""For a column's name, the values that keep a row and those that turn it down."""
_REVIEWS = ("status", "state", "review", "decision", "verdict", "answer")
_DOUBTS = {"reject", "rejected", "discarded", "ignore", "ignored", "skipped"}


def rejected_rows(table: Table, used: Collection[int], notes: list[str]) -> set[int]:
    """Return the positions of the rows to leave out, and note them.

    ``used`` are the positions of the input and label columns. Where the verdict is itself the
    label, only the rows that got none are left out.

    Raises:
        TorchdropError: If leaving them out leaves no row.
    """
    rejected: set[int] = set()
    for i, column in enumerate(table.columns):
        key = name_key(column.name)
        if key not in _VERDICTS and not key.endswith(_REVIEWS):
            continue
        values = {str(cell).lower() for cell in column.filled()}
        keeping, dropping = _VERDICTS.get(key, (set(), set()))
        is_verdict = values <= keeping | dropping
        marks = values & (dropping if is_verdict else _DOUBTS)
        if i in used:
            marks &= {"ignore"} if is_verdict else set()
        if not marks:
            continue
        rows = [row for row, cell in enumerate(column.cells) if str(cell).lower() in marks]
        found = (
            f"{len(rows):,} row(s) whose {column.name!r} is {' or '.join(sorted(marks))} "
            f"({some_rows([table.numbers[row] for row in rows])})"
        )
        if not is_verdict:
            notes.append(f"{table.path} has {found}. They are used: delete any that is not valid.")
            continue
        rejected.update(rows)
        if len(rejected) == len(table):
            raise TorchdropError(f"{table.path} has only {found}. Export the accepted rows.")
        hint = "" if i in used else f" To learn the verdict itself, pass --label {column.name}."
        notes.append(f"{table.path}: skipped {found}.{hint}")
    return rejected
