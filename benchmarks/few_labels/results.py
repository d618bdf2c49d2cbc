"""Stores each finished run in a JSON file, and makes Markdown tables from it."""

from __future__ import annotations

import json
from pathlib import Path
from statistics import fmean
from typing import Any

from scipy import stats

from benchmarks.few_labels.sets import SETS
from benchmarks.few_labels.suites import Suite
from torchdrop.storage import write_atomically

Run = dict[str, Any]
_KEY = ("set", "contender", "rows", "budget")
_COSTS = {
    "calibration_error": ("Calibration error", ".3f"),
    "seconds": ("Seconds", ".0f"),
    "first_model_seconds": ("Seconds to a model", ".0f"),
    "peak_gb": ("Peak GB", ".2f"),
    "threads": ("Threads", "d"),
}


def load(path: Path) -> list[Run]:
    return json.loads(path.read_bytes()) if path.exists() else []


def is_same(first: Run, second: Run) -> bool:
    return all(first[name] == second[name] for name in _KEY)


def add(path: Path, run: Run) -> None:
    """Store a run, in place of an earlier one of the same kind. Each takes one line."""
    runs = [other for other in load(path) if not is_same(other, run)] + [run]
    write_atomically(path, ("[\n" + ",\n".join(map(json.dumps, runs)) + "\n]\n").encode())


def tables(runs: list[Run], suite: Suite, rows: str, budget: int) -> str:
    """Return a suite's scores, then what its runs of ``fit`` cost. A missing run leaves a gap."""
    found = {
        (r["set"], r["contender"]): r for r in runs if (r["rows"], r["budget"]) == (rows, budget)
    }
    scores = {}
    for name in suite.sets:
        ours, *others = (_points(found.get((name, contender))) for contender in suite.contenders)
        scores[name] = [ours, *others, None if None in (ours, *others) else ours - max(others)]
    lines = [[name, SETS[name].metric, *map(_cell, row)] for name, row in scores.items()]
    if len({SETS[name].metric for name in suite.sets}) == 1:
        columns = zip(*scores.values(), strict=True)
        lines.append(["Mean", "", *(_cell(None if None in c else fmean(c)) for c in columns)])
    costs = [
        [*key, *(_cell(found[key][field], form) for field, (_, form) in _COSTS.items())]
        for key in ((name, contender) for name in suite.sets for contender in suite.contenders)
        if key in found and key[1].startswith("fit")
    ]
    blocks = [
        f"On {rows} rows, with {budget} s for each run.",
        markdown(["Set", "Metric", *suite.contenders, "Lead over the next best"], lines),
        costs and markdown(["Set", "Run", *(title for title, _ in _COSTS.values())], costs),
    ]
    return "\n\n".join(filter(None, blocks))


def _points(run: Run | None) -> float | None:
    if run is None or run["score"] is None:
        return None
    return run["score"] * (1 if SETS[run["set"]].metric == "bleu" else 100)


def _cell(value: float | None, form: str = ".1f") -> str:
    return "" if value is None else format(value, form)


def difference(gains: list[float]) -> str:
    """Return the mean of paired differences, with its 95% t interval."""
    if len(gains) < 2:
        return f"{gains[0]:+.1f}" if gains else ""
    mean = fmean(gains)
    half = stats.t.ppf(0.975, len(gains) - 1) * stats.sem(gains)
    return f"{mean:+.1f} [{mean - half:+.1f}, {mean + half:+.1f}]"


def markdown(titles: list[str], rows: list[list[str]]) -> str:
    rule = ["---"] * 2 + ["--:"] * (len(titles) - 2)
    return "\n".join(f"| {' | '.join(row)} |" for row in (titles, rule, *rows))
