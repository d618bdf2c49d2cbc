"""``torchdrop.study.compare``: the statistics and report, for the user's own training code."""

from __future__ import annotations

import os
import time
import warnings
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from torchdrop.errors import TorchdropError, TorchdropWarning
from torchdrop.report import as_text
from torchdrop.study.comparison import outputs
from torchdrop.study.comparison.arms import find, gather
from torchdrop.study.comparison.direction import direction
from torchdrop.study.comparison.journal import JOURNAL, Journal, ScoreRecord
from torchdrop.study.comparison.plan import lock_comparison
from torchdrop.study.comparison.verdicts import LARGEST_SCORE, SEEDS_ADDED_NOTE, Arm, Context, judge

_FEWEST_ROWS = 20


class Comparison(dict[str, Any]):
    """The content of ``comparison.json``, as a dict that prints as a table."""

    def __repr__(self) -> str:
        return as_text(self)


def compare(
    fn: Callable[[str, int], Any],
    methods: str | Iterable[str],
    seeds: int | Iterable[int] = 5,
    out: str | os.PathLike[str] | None = None,
    *,
    baseline: str = "default",
    metric: str = "score",
    lower_is_better: bool | None = None,
) -> dict[str, Any]:
    """Call ``fn(spec, seed)`` for each method and seed, and say which methods beat the baseline.

    >>> print(compare(train_and_score, ["unidrop", "moredrop:p=0.1/0.3"], out="runs/study"))

    ``default`` and ``none`` are always among the methods. An error in ``fn`` is raised as it is
    until a call has given a score. After that, the call is reported as failed.

    Args:
        fn: Seeds its own training, applies the spec, and returns a score. If it returns a score
            for each eval row instead, always in the same order, the intervals allow for the rows.
        methods: One spec or several. A spec may sweep values: ``moredrop:p=0.1/0.3``.
        seeds: The number of seeds, counted from 0, or a list of seeds.
        out: A folder for the report. Calls that are on record there are not made again.
        baseline: The spec that the others are compared with.
        metric: The name of the score.
        lower_is_better: By default, true where ``metric`` names a loss or an error.

    Returns:
        A dict with the fields of ``comparison.json``, which prints as a table.

    Raises:
        TorchdropError: If a spec or a returned score is not valid, ``out`` holds other files,
            or every call for the baseline fails.
    """
    if not callable(fn):
        raise TorchdropError(f"compare takes a function fn(spec, seed) first, but got {fn!r}.")
    specs = [methods] if isinstance(methods, str) else list(methods)
    if wrong := [spec for spec in specs if not isinstance(spec, str)]:
        raise TorchdropError(
            f"compare takes specs, such as 'moredrop:p=0.2', but got {wrong[0]!r}."
        )
    gather([*specs, baseline])
    asked, folder = _seeds(seeds), None if out is None else Path(out)
    with lock_comparison(folder) if folder else nullcontext():
        if folder:
            outputs.check_replaceable(folder)
        journal = Journal(folder, metric)
        # What is on record stays in, so that nothing is dropped after its result was seen.
        before = list(dict.fromkeys(record.seed for record in journal.records))
        names = gather(
            [*dict.fromkeys(record.method for record in journal.records), *specs, baseline]
        )
        arms, baseline = {name: Arm(name) for name in names}, str(find(baseline, names))
        chosen = list(dict.fromkeys([*before, *asked]))
        lower, notes = direction(metric, lower_is_better)
        if folder and before and chosen != before and (folder / outputs.COMPARISON).exists():
            notes.append(SEEDS_ADDED_NOTE)
        notes += _call_all(fn, arms, chosen, journal)
        if not arms[baseline].scores:
            raise TorchdropError(
                f"Every call for the baseline, {baseline}, failed, so there is nothing to compare "
                f"with. The first: {arms[baseline].errors[chosen[0]]}"
            )
        first = journal.records[0].score
        rows = len(first) if isinstance(first, list) else None
        if rows:
            notes.append(f"Each call returned {rows:,} numbers, taken as one for each eval row.")
        context = Context(metric, lower, baseline, chosen, rows=rows, notes=notes)
        comparison = judge(list(arms.values()), context)
        if folder:
            outputs.publish(comparison, folder)
    return Comparison(comparison)


def _seeds(seeds: Any) -> list[int]:
    listed = range(seeds) if isinstance(seeds, Integral) else seeds
    found = list(listed) if isinstance(listed, Iterable) else []
    if not found or not all(isinstance(s, Integral) for s in found) or len(set(found)) < len(found):
        raise TorchdropError(
            f"seeds must be a count of 1 or more, or different whole numbers, not {seeds!r}."
        )
    return [int(seed) for seed in found]


def _call_all(fn: Any, arms: dict[str, Arm], seeds: list[int], journal: Journal) -> list[str]:
    """Fill the arms with scores, from the journal or from new calls, and return any notes."""
    known = {(record.method, record.seed): record for record in journal.records}
    reused = 0
    for seed in seeds:
        for name, arm in arms.items():
            if (name, seed) in known:
                reused += 1
            call = known.get((name, seed)) or _call(fn, name, seed, journal)
            if isinstance(call, str):
                arm.errors[seed] = call
                warnings.warn(f"{name}, seed {seed} failed: {call}", TorchdropWarning, stacklevel=3)
                continue
            arm.scores[seed], arm.seconds[seed] = float(np.mean(call.score)), call.seconds
            if isinstance(call.score, list):
                arm.row_scores[seed] = np.array(call.score)
    note = (
        f"{reused:,} scores come from an earlier call. If the code has changed, delete {JOURNAL}."
    )
    return [note] if reused else []


def _call(fn: Any, spec: str, seed: int, journal: Journal) -> ScoreRecord | str:
    """Call the user's function, and return its record or the reason why it failed."""
    started = time.perf_counter()
    try:
        returned = fn(spec, seed)
    except Exception as error:
        if not journal.records:  # a mistake in the code, which needs its traceback
            raise
        return f"{type(error).__name__}: {error}"
    seconds, score = time.perf_counter() - started, _as_array(returned)
    if not (np.abs(score) < LARGEST_SCORE).all():
        return "Its score is NaN or infinite."
    if journal.records and score.size != (before := np.size(journal.records[0].score)):
        raise TorchdropError(
            f"fn returned {score.size:,} score(s) for {spec}, seed {seed}, and {before:,} before. "
            "Score every run on the same rows."
        )
    return journal.add(spec, seed, score.tolist(), seconds)


def _as_array(returned: Any) -> Any:
    score = np.squeeze(returned.tolist() if hasattr(returned, "tolist") else returned)
    # A few numbers are more likely several metrics, or a score for each epoch.
    fewest = 3 if score.dtype == bool else _FEWEST_ROWS
    few = score.ndim > 0 and score.size < fewest
    if score.dtype.kind not in "biuf" or score.ndim > 1 or few:
        raise TorchdropError(
            f"fn must return one number, or one for each of {_FEWEST_ROWS} eval rows or more, but "
            f"returned {repr(returned)[:80]}."
        )
    return score.astype(float)
