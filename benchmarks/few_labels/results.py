"""Stores each finished run in a JSON file, and makes Markdown tables from it."""

from __future__ import annotations

import json
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

from scipy import stats

from benchmarks.few_labels.sets import SETS
from benchmarks.few_labels.suites import PEERS, Suite
from torchdrop.storage import write_atomically

Run = dict[str, Any]
_KEY = ("set", "draw", "contender", "rows", "budget", "threads")
_COSTS = {
    "calibration_error": ("Calibration error", ".3f"),
    "seconds": ("Seconds", ".0f"),
    "first_model_seconds": ("First model", ".0f"),
    "peak_gb": ("Peak GB", ".2f"),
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
    """Return a suite's scores and leads, then its runs of ``fit``. A missing run leaves a gap."""
    found = {
        (run["set"], run["draw"], run["contender"]): run
        for run in runs
        if (run["rows"], run["budget"]) == (rows, budget) and run["set"] in suite.sets
    }
    draws = sorted({key[:2] for key in found}, key=lambda k: (suite.sets.index(k[0]), k[1]))
    scores = [
        [
            name,
            str(draw + 1),
            *(_cell(_points(found.get((name, draw, c)))) for c in suite.contenders),
        ]
        for name, draw in draws
    ]
    first, *others = suite.contenders
    rivals = {other: [other] for other in others}
    if set(PEERS) <= set(others):
        rivals["the best peer"] = list(PEERS)
    leads = [
        [title, str(len(gains)), difference(gains)]
        for title, names in rivals.items()
        if (gains := _leads(found, first, names))
    ]
    details = [_details(found[key]) for draw in draws if (key := (*draw, first)) in found]
    titles = ["Set", "Encoder", "Score", "Stated", *(title for title, _ in _COSTS.values())]
    shares = [
        [name, str(len(used)), f"{fmean(used):.2f}"]
        for name in suite.contenders
        if (
            used := [
                _share(r) for r in found.values() if r["contender"] == name and "cpu_seconds" in r
            ]
        )
    ]
    blocks = [
        f"On {rows} rows, with {budget} s for each run.",
        markdown(["Set", "Draw", *suite.contenders], scores),
        leads and markdown([f"Lead of {first} over", "Sets", "Points"], leads),
        details and markdown(titles, details),
        shares and markdown(["Contender", "Runs", "Share of its threads' time"], shares),
    ]
    return "\n\n".join(filter(None, blocks))


def _leads(found: dict[Any, Run], first: str, rivals: list[str]) -> list[float]:
    """Return each set's mean lead over the best of ``rivals``, from draws that shared a machine."""
    pairs = defaultdict(list)
    for (name, draw, contender), run in found.items():
        others = [found.get((name, draw, rival), {}) for rival in rivals]
        if contender == first and all(other.get("machine") == run["machine"] for other in others):
            pairs[name].append([_points(run) - _points(other) for other in others])
    return [min(map(fmean, zip(*draws, strict=True))) for draws in pairs.values()]


def _share(run: Run) -> float:
    """Below 1, the run waited, or other programs had its cores."""
    return run["cpu_seconds"] / run["seconds"] / run["threads"]


def _details(run: Run) -> list[str]:
    low, high = (_points(run | {"score": end}) for end in run["stated_interval"] or (None, None))
    stated = f"{_cell(_points(run | {'score': run['stated']}))} [{_cell(low)}, {_cell(high)}]"
    stated += "" if run["stated_step"] != "Frozen" else ", frozen"
    costs = (_cell(run[field], form) for field, (_, form) in _COSTS.items())
    return [run["set"], run["encoder"][0].rpartition("/")[2], _cell(_points(run)), stated, *costs]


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
