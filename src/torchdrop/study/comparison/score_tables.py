"""A table of scores from the user's own training code: a row a run, or a column a method."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from torchdrop.data import names
from torchdrop.data.numbers import Written, is_number, parse_numbers
from torchdrop.data.readers import is_delimited, read_table
from torchdrop.data.table import Table, name_key, some_rows
from torchdrop.errors import TorchdropError

Seed = int | str

# Column names as name_key reduces them, in order of preference.
_METHODS = ("method", "spec", "arm")
_SEEDS = ("seed", "run")
_SECONDS = ("seconds", "time", "time(s)", "secs", "runtime", "traintime", "trainruntime")
_EVAL = ("evaluation", "eval", "validation", "valid", "val", "dev")

_INDEX = re.compile(rf"{'|'.join(names.IDS)}|unnamed:\d+(\.\d+)?|level\d")
_TOTAL = re.compile(r"((grand)?totals?|sum|average|mean):?")
_SUMMARY = re.compile(
    rf"{_TOTAL.pattern}|(avg|median|min|max|std|std?\.?dev|sd|sem?|standarddeviation|variance|count"
    r"|all|overall|diff|difference|delta)[.:]?"
)
_ASIDE = re.compile(r"notes?|comments?|remarks?|date|status|epochs?|steps?|lr|fold")
_METRIC = re.compile(
    rf"({'|'.join(_EVAL)}|test|train)?/?"
    r"(score|value|acc|accuracy|loss|f1(macro|micro)?|matthews|pearson|spearman|rmse|mae|bleu)"
)
_FAILED = re.compile(
    r"(?i)-?nan|<?#?n/?a>?|null|none|missing|fail(ed|ure)?|error|crash(ed)?|diverged|oom|timeout"
    r"|[-\u2013\u2014]+|#(div/0|num|value|ref)!"
)
_INFINITE = re.compile(r"(?i)[+\-\u2212]?(inf(inity)?|\u221e)")
_PARAMETER = re.compile(r"\w+\s*=")
_FORMS = "Give the columns method, seed and score; or a seed column and a column for each method."
_QUOTE = 'Put quotes around a spec that holds commas: "moredrop:p=0.1,alpha=1".'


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


class _Run(NamedTuple):
    method: str
    seed: Seed
    row: int
    column: int
    """Where its score is."""


def read_scores(path: Path, metric: str | None = None) -> ScoreTable:
    """Read a long or a wide table. ``metric`` names the score column of a long one."""
    table = read_table(path, (*_METHODS, *_SEEDS, *([metric] if metric else ())))
    notes = list(table.notes)
    method, seed = _named(table, _METHODS), _named(table, _SEEDS)
    if seed is None:
        raise TorchdropError(f"{path} has no seed column. {_FORMS} {table.listing()}")
    rows = _rows_of_runs(table, method, seed, notes)
    columns = [i for i in range(len(table.columns)) if i not in (method, seed)]
    columns = [i for i in columns if not _is_index(table, i, rows)]
    clock = _named(table, _SECONDS)
    if method is None:
        name, on_eval, clock = "score", None, None
        arms = _method_columns(table, columns, rows, metric, notes)
        runs = [
            _Run(table.columns[i].name, _seed(table, r, seed), r, i) for i in arms for r in rows
        ]
    else:
        score, on_eval = _score_columns(table, [i for i in columns if i != clock], metric, notes)
        name = table.columns[score].name
        runs = [_Run(_needed(table, r, method), _seed(table, r, seed), r, score) for r in rows]
    runs = _under_one_name(table, runs, notes)
    _check_once_each(table, runs)

    eval_runs = [] if on_eval is None else [run._replace(column=on_eval) for run in runs]
    values = _scores(table, runs + eval_runs, notes)
    scores = values[: len(runs)]
    failed = [run for run, value in zip(runs, scores, strict=True) if value is None]
    if len(failed) == len(runs):
        raise TorchdropError(f"{path} has no run with a score. {_FORMS} {table.listing()}")
    if failed:
        where = some_rows(sorted({table.numbers[run.row] for run in failed}))
        notes.append(f"{path}: no score for {len(failed)} of {len(runs)} runs ({where}).")
    return ScoreTable(
        metric=name,
        scores=_by_method(runs, scores),
        seconds={} if clock is None else _seconds(table, runs, clock, notes),
        eval_scores=_by_method(eval_runs, values[len(runs) :]),
        notes=notes,
    )


def _text(table: Table, row: int, column: int) -> str:
    cell = table.columns[column].cells[row]
    return "" if cell is None else str(cell)


def _named(table: Table, wanted: Sequence[str]) -> int | None:
    for name in wanted:
        found = [i for i, column in enumerate(table.columns) if name_key(column.name) == name]
        if len(found) > 1:
            raise TorchdropError(f"{table.path} has {len(found)} columns named {name!r}. Keep one.")
        if found:
            return found[0]
    return None


def _is_index(table: Table, column: int, rows: list[int]) -> bool:
    """Whether it holds row numbers or nothing. A column with no name is called by its position."""
    name = table.columns[column].name
    cells = [cell for row in rows if (cell := _text(table, row, column))]
    if name == str(column):
        return not cells or (column == 0 and all(cell.isdecimal() for cell in cells))
    return bool(_INDEX.fullmatch(name_key(name)))


def _rows_of_runs(table: Table, method: int | None, seed: int, notes: list[str]) -> list[int]:
    """All rows but a spreadsheet's means and totals."""
    rows, summaries = [], []
    for row in range(len(table)):
        cells = [_text(table, row, i) for i in range(len(table.columns))]
        label = cells[seed] or next(filter(None, cells), "")
        if _SUMMARY.fullmatch(name_key(label)):
            summaries.append(table.numbers[row])
        elif label:
            rows.append(row)
            if method is not None:
                _check_method(table.where(row), *cells[method : method + 2])
    if summaries:
        notes.append(f"{table.path}: skipped {some_rows(summaries)} as a summary of other rows.")
    return rows


def _check_method(where: str, name: str, following: str = "") -> None:
    # With an empty last field, a spec cut at its comma still fits the header's width.
    if "=" in name and ":" in name and _PARAMETER.match(following):
        raise TorchdropError(f"{where}: {following!r} looks like the rest of {name!r}. {_QUOTE}")
    if _TOTAL.fullmatch(name_key(name)):
        raise TorchdropError(
            f"{where}: {name!r} could be a method, or a summary of other rows. "
            "Delete the row, or give the method another name."
        )


def _method_columns(
    table: Table, columns: list[int], rows: list[int], metric: str | None, notes: list[str]
) -> list[int]:
    """The columns of a wide table. A long one whose method column is misnamed must not pass."""
    arms = []
    for i in columns:
        name, before = table.columns[i].name, table.columns[i - 1].name if i else ""
        key = name_key(name)
        cells = [cell for row in rows if (cell := _text(table, row, i))]
        is_text = bool(cells) and not any(is_number(c) or _FAILED.fullmatch(c) for c in cells)
        if "=" in before and ":" in before and _PARAMETER.match(name):
            raise TorchdropError(
                f"{table.path}: the column {name!r} looks like the rest of {before!r}. {_QUOTE}"
            )
        if _SUMMARY.fullmatch(key) or _ASIDE.fullmatch(key) or key in (*_SECONDS, *_SEEDS):
            notes.append(f"{table.path}: skipped the column {name!r}, which is not a method.")
        elif is_text:
            raise TorchdropError(
                f"{table.path} has no method column, and {name!r} holds text, not scores. "
                "Rename it to method if it names the methods, or else delete it."
            )
        elif _METRIC.fullmatch(key) or key == name_key(metric or ""):
            raise TorchdropError(f"{table.path} has no method column. {_FORMS} {table.listing()}")
        elif name == str(i):
            raise TorchdropError(
                f"{table.path}: column {i}, counting from 0, has scores but no method's name. "
                "Name it, or delete it."
            )
        else:
            arms.append(i)
    if _test_and_eval(table, arms):
        raise TorchdropError(
            f"{table.path} has an eval and a test column for a method. Give a row for each run, "
            "with the columns method, seed, eval and test."
        )
    if metric and name_key(metric) != "score":
        raise TorchdropError(
            f"--metric names a score column, but {table.path} has a column for each method. "
            "Leave it out."
        )
    return arms


def _score_columns(
    table: Table, columns: list[int], metric: str | None, notes: list[str]
) -> tuple[int, int | None]:
    """The score column of a long table, and the eval column that goes with a test one."""
    pairs = _test_and_eval(table, columns)
    numeric = [i for i in columns if any(is_number(str(c)) for c in table.columns[i].cells if c)]
    numeric = [i for i in numeric if not _ASIDE.fullmatch(name_key(table.columns[i].name))]
    wanted = name_key(metric or "score")
    named = _named(table, [wanted])
    if named is None and wanted in pairs:
        named = pairs[wanted][0]
    if named is None and metric:
        named = table.find(metric)
    if named is None:
        paired = (test for test, other in pairs.values() if {test, other} == set(numeric))
        named = numeric[0] if len(numeric) == 1 else next(paired, None)
    if named is None and numeric:
        listed = ", ".join(repr(table.columns[i].name) for i in numeric)
        raise TorchdropError(
            f"{table.path} has several columns of numbers: {listed}. Name the score with --metric."
        )
    if named is None:
        raise TorchdropError(f"{table.path} has no column of scores. {_FORMS} {table.listing()}")
    name = table.columns[named].name
    if name_key(name) in (*_METHODS, *_SEEDS):
        raise TorchdropError(f"--metric {metric} does not name a score. {table.listing()}")
    on_eval = dict(pairs.values()).get(named)
    if not metric and (others := [i for i in numeric if i not in (named, on_eval)]):
        listed = ", ".join(repr(table.columns[i].name) for i in others)
        notes.append(f"{table.path}: read {name!r}, not {listed}. --metric names another column.")
    return named, on_eval


def _test_and_eval(table: Table, columns: list[int]) -> dict[str, tuple[int, int]]:
    """Pairs such as test_acc and val_acc, by the name that they share."""

    def by_stem(splits: Sequence[str]) -> dict[str, int]:
        split = "|".join(splits)
        found: dict[str, int] = {}
        for i in columns:
            key = re.sub(r"[/.()]", "", name_key(table.columns[i].name))
            if match := re.fullmatch(rf"(?:{split})(.*)|(.*?)(?:{split})", key):
                found.setdefault(match[1] or match[2] or "score", i)
        return found

    evals = by_stem(_EVAL)
    return {stem: (i, evals[stem]) for stem, i in by_stem(["test"]).items() if stem in evals}


def _needed(table: Table, row: int, column: int) -> str:
    if not (text := _text(table, row, column)):
        raise TorchdropError(
            f"{table.where(row)}: {table.columns[column].name!r} is empty. "
            "Fill it in on every row, or delete the row."
        )
    return text


def _seed(table: Table, row: int, column: int) -> Seed:
    text = _needed(table, row, column)
    if _FAILED.fullmatch(text):
        raise TorchdropError(
            f"{table.where(row)}: {text!r} is not a seed. Fill it in, or delete the row."
        )
    if re.fullmatch(r"[1-9]\d{0,2}([., '\u202f]\d{3}){1,9}", text):  # a spreadsheet's 1,234
        return int(re.sub(r"\D", "", text))
    # pandas writes 1.0 for 1 in a column that has a gap.
    whole = re.fullmatch(r"([+-]?\d{1,30})([.,]00?)?", text)
    return int(whole[1]) if whole else text


def _under_one_name(table: Table, runs: list[_Run], notes: list[str]) -> list[_Run]:
    def key(name: str) -> str:
        return "".join(unicodedata.normalize("NFKC", name).split()).casefold()

    first: dict[str, str] = {}
    merged = {
        name: first.setdefault(key(name), name)
        for name in dict.fromkeys(run.method for run in runs)
    }
    notes += [f"{table.path}: read {a!r} as the method {b!r}." for a, b in merged.items() if a != b]
    return [run._replace(method=merged[run.method]) for run in runs]


def _check_once_each(table: Table, runs: list[_Run]) -> None:
    seen: dict[tuple[str, Seed], _Run] = {}
    for run in runs:
        first = seen.setdefault((run.method, run.seed), run)
        if first.column != run.column:
            raise TorchdropError(
                f"{table.path} has two columns for the method {run.method!r}. Keep or rename one."
            )
        if first.row != run.row:
            raise TorchdropError(
                f"{table.where(run.row)}: {run.method!r} has seed {run.seed} already, in row "
                f"{table.numbers[first.row]}. Keep one row for each run, and give runs with other "
                "settings another method name."
            )


def _scores(table: Table, runs: list[_Run], notes: list[str]) -> list[float | None]:
    scored = []
    for run in runs:
        text, name = _text(table, run.row, run.column), table.columns[run.column].name
        if table.widths and table.widths[run.row] <= run.column:
            raise TorchdropError(
                f"{table.where(run.row)}: it ends before the column {name!r}. "
                "Add the score, or an empty field for a run that failed."
            )
        if is_number(text):
            scored.append(run)
        elif text and not _FAILED.fullmatch(text):
            cause = "is infinite" if _INFINITE.fullmatch(text) else "is not a number"
            raise TorchdropError(
                f"{table.where(run.row)}: {text[:40]!r} in the column {name!r} {cause}. "
                "Give one number, or leave it empty for a run that failed."
            )
    values = dict(zip(scored, _numbers(table, scored), strict=True))
    if any(_text(table, run.row, run.column).endswith("%") for run in scored):
        notes.append(f"{table.path}: the scores are in percent, so 85% is read as 85.")
    return [values.get(run) for run in runs]


def _numbers(table: Table, runs: list[_Run]) -> list[float]:
    """All at once, since scores that are compared must share a decimal mark and a unit."""
    cells = [_text(table, run.row, run.column) for run in runs]
    written = Written(cells, lambda i: table.where(runs[i].row), not is_delimited(table.path))
    try:
        (values,) = parse_numbers([written])
    except TorchdropError as error:  # its advice is worded for the labels of a data set
        message = str(error).replace(", in every split", "").replace("every label", "every score")
        raise TorchdropError(message) from None
    if any("." in cell and "," in cell for cell in cells):  # 1.250,5 shows what a point is
        return values
    for i, (cell, value) in enumerate(zip(cells, values, strict=True)):
        # Beside 85,2 a point counts as a thousands separator, but a score is rarely that large.
        if re.fullmatch(r"-?\d+\.\d{3}", cell) and value != float(cell):
            raise TorchdropError(
                f"{written.where(i)}: {cell!r} has a point, but other numbers have a decimal "
                "comma. Use one of them throughout, and no thousands separator."
            )
    return values


def _seconds(
    table: Table, runs: list[_Run], column: int, notes: list[str]
) -> dict[str, dict[Seed, float]]:
    """A column of dates or clock times is no reason to refuse the scores."""
    timed = [run._replace(column=column) for run in runs]
    try:
        values = _scores(table, timed, [])
    except TorchdropError:
        values = None
    # A billion seconds is 31 years: that is a timestamp.
    if values is None or not all(0 <= (value or 0) < 1e9 for value in values):
        name = table.columns[column].name
        notes.append(f"{table.path}: skipped the column {name!r}, which is not plain seconds.")
        return {}
    seconds: dict[str, dict[Seed, float]] = {}
    for run, value in zip(timed, values, strict=True):
        if value:
            seconds.setdefault(run.method, {})[run.seed] = value
    return seconds


def _by_method(runs: list[_Run], values: list[float | None]) -> dict[str, dict[Seed, float | None]]:
    nested: dict[str, dict[Seed, float | None]] = {}
    for run, value in zip(runs, values, strict=True):
        nested.setdefault(run.method, {})[run.seed] = value
    return nested
