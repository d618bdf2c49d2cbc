"""Reads a table of scores from the user's own training code.

A long table has a row for each run. A wide one has a row for each seed, and a column for each
method. docs/compare.md lists the rules.
"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from torchdrop.data.table import some_rows
from torchdrop.study.comparison.score_tables import columns, words
from torchdrop.study.comparison.score_tables.runs import ScoreCell, list_runs, rows_of_runs
from torchdrop.study.comparison.score_tables.sheet import Sheet
from torchdrop.study.comparison.score_tables.values import read_seconds, read_values
from torchdrop.study.comparison.verdicts import Seed

Value = TypeVar("Value")


@dataclass(frozen=True)
class ScoreTable:
    metric: str
    """The score column's name, or ``score`` for a wide table."""
    scores: dict[str, dict[Seed, float | None]]
    """By method and seed, in the file's order. None is a run that failed."""
    seconds: dict[str, dict[Seed, float]]
    eval_scores: dict[str, dict[Seed, float | None]]
    """Empty, unless the table has both an eval and a test score. ``scores`` is then the test's."""
    notes: list[str]


def read_scores(path: Path, metric: str | None = None) -> ScoreTable:
    """Read a long or a wide table. ``metric`` names the score column of a long one."""
    sheet = Sheet(path, metric)
    rows = rows_of_runs(sheet)
    candidates = columns.candidates(sheet, rows)
    if sheet.method is None:
        name, on_eval, clock = "score", None, None
        runs = list_runs(sheet, rows, columns.of_methods(sheet, candidates, rows, metric))
    else:
        clock = sheet.find(words.SECONDS)
        score, on_eval = columns.of_score(sheet, [i for i in candidates if i != clock], metric)
        name, runs = sheet.names[score], list_runs(sheet, rows, [score])

    eval_runs = [] if on_eval is None else [run._replace(column=on_eval) for run in runs]
    values = read_values(sheet, runs + eval_runs)
    failed = [run for run in runs if run not in values]
    if len(failed) == len(runs):
        raise sheet.lacks("run with a score")
    if any(sheet.text(cell.row, cell.column).endswith("%") for cell in values):
        sheet.note("the scores are in percent, so 85% is read as 85.")
    if failed:
        where = some_rows(sorted({sheet.table.numbers[run.row] for run in failed}))
        sheet.note(f"no score for {len(failed)} of {len(runs)} runs ({where}).")
    seconds = {} if clock is None else read_seconds(sheet, runs, clock)
    return ScoreTable(
        metric=name,
        scores=_by_method({run: values.get(run) for run in runs}),
        seconds=_by_method(seconds),
        eval_scores=_by_method({run: values.get(run) for run in eval_runs}),
        notes=sheet.notes,
    )


def _by_method(values: dict[ScoreCell, Value]) -> dict[str, dict[Seed, Value]]:
    nested: dict[str, dict[Seed, Value]] = {}
    for run, value in values.items():
        nested.setdefault(run.method, {})[run.seed] = value
    return nested
