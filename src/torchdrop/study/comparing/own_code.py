"""``torchdrop.study.compare``: the statistics and report, for the user's own training code."""

from __future__ import annotations

import json
import os
import time
import warnings
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from torchdrop.data.atomic import write_atomically
from torchdrop.errors import TorchdropError, TorchdropWarning
from torchdrop.study.comparing import outputs
from torchdrop.study.comparing.arms import find, gather
from torchdrop.study.comparing.plan import claim
from torchdrop.study.comparing.verdicts import Arm, Context, is_lower_better, judge
from torchdrop.study.report import as_text

_JOURNAL = "calls.jsonl"
_FEWEST_ROWS = 3


class Comparison(dict[str, Any]):
    """What ``comparison.json`` holds. It prints as the terminal's table."""

    def __repr__(self) -> str:
        return as_text(self)


class _Call(NamedTuple):
    method: str
    seed: int
    score: float | list[float]
    seconds: float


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

    ``default`` and ``none`` are always among the methods. The result is a dict with the fields
    of ``comparison.json``. A call that raises is reported as failed, unless it is the first.

    Args:
        fn: Seeds its own training, applies the spec, and returns a score. If it returns a score
            for each eval row instead, always in the same order, the intervals allow for the rows.
        seeds: How many, from 0, or which.
        out: A folder for the report. Calls that are on record there are not made again.
        lower_is_better: By default, true where ``metric`` names a loss or an error.
    """
    if not callable(fn):
        raise TorchdropError(f"compare takes a function fn(spec, seed) first, but got {fn!r}.")
    specs = [methods] if isinstance(methods, str) else list(methods)
    if odd := [spec for spec in specs if not isinstance(spec, str)]:
        raise TorchdropError(f"compare takes specs, such as 'moredrop:p=0.2', but got {odd[0]!r}.")
    arms = {name: Arm(name) for name in gather([*specs, baseline])}
    chosen, baseline = _seeds(seeds), str(find(baseline, arms))
    folder = None if out is None else Path(out)
    with claim(folder) if folder else nullcontext():
        journal = _Journal(folder)
        notes = _call_all(fn, arms, chosen, journal)
        if not arms[baseline].scores:
            raise TorchdropError(
                f"Every call for the baseline, {baseline}, failed, so there is nothing to compare "
                f"with. The first: {arms[baseline].errors[chosen[0]]}"
            )
        rows = np.size(journal.calls[0].score)
        lower = is_lower_better(metric) if lower_is_better is None else lower_is_better
        context = Context(
            metric, lower, baseline, chosen, None, rows if rows > 1 else None, {}, notes
        )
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


class _Journal:
    """The calls that gave a score. With a folder, they outlast a crash."""

    def __init__(self, folder: Path | None) -> None:
        self.file = folder / _JOURNAL if folder else None
        self.calls: list[_Call] = []
        self._lines: list[bytes] = []
        if self.file is None:
            return
        outputs.check_replaceable(self.file.parent)
        try:
            self._lines = self.file.read_bytes().splitlines() if self.file.exists() else []
            self.calls = [_Call(**json.loads(line)) for line in self._lines]
        except (OSError, ValueError, TypeError):
            raise TorchdropError(
                f"{self.file} is damaged, or another tool's. Move it, or choose another folder."
            ) from None

    def add(self, call: _Call) -> None:
        self.calls.append(call)
        if self.file:
            self._lines.append(json.dumps(call._asdict()).encode())
            write_atomically(self.file, b"\n".join([*self._lines, b""]))


def _call_all(fn: Any, arms: dict[str, Arm], seeds: list[int], journal: _Journal) -> list[str]:
    known, reused = {(call.method, call.seed): call for call in journal.calls}, 0
    for seed in seeds:
        for name, arm in arms.items():
            reused += (name, seed) in known
            call = known.get((name, seed)) or _call(fn, name, seed, journal)
            if isinstance(call, str):
                arm.errors[seed] = call
                warnings.warn(f"{name}, seed {seed} failed: {call}", TorchdropWarning, stacklevel=3)
                continue
            arm.scores[seed], arm.seconds[seed] = float(np.mean(call.score)), call.seconds
            if isinstance(call.score, list):
                arm.parts[seed] = np.array(call.score)
    note = (
        f"{reused:,} scores come from an earlier call. If the code has changed, delete {_JOURNAL}."
    )
    return [note] if reused else []


def _call(fn: Any, spec: str, seed: int, journal: _Journal) -> _Call | str:
    """The call's record, or why it failed."""
    started = time.perf_counter()
    try:
        returned = fn(spec, seed)
    except Exception as error:
        if not journal.calls:  # a mistake in the code, which needs its traceback
            raise
        return f"{type(error).__name__}: {error}"
    seconds, score = time.perf_counter() - started, _as_array(returned)
    if not np.isfinite(score).all():
        return "Its score is NaN or infinite."
    if journal.calls and score.size != (before := np.size(journal.calls[0].score)):
        raise TorchdropError(
            f"fn returned {score.size:,} score(s) for {spec}, seed {seed}, and {before:,} before. "
            "Score every run on the same rows."
        )
    journal.add(_Call(spec, seed, score.tolist(), seconds))
    return journal.calls[-1]


def _as_array(returned: Any) -> Any:
    score = np.squeeze(returned.tolist() if hasattr(returned, "tolist") else returned)
    if (
        score.dtype.kind not in "biuf"
        or score.ndim > 1
        or (score.ndim and score.size < _FEWEST_ROWS)
    ):
        raise TorchdropError(
            "fn must return one number, or a list with one for each eval row, but returned "
            f"{repr(returned)[:80]}."
        )
    return score.astype(float)
