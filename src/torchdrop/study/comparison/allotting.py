"""``compare --budget``: chooses the seeds and arms that the time allows."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from torchdrop.errors import TorchdropError
from torchdrop.study.budget import Clock, duration
from torchdrop.study.comparison.arms import ALWAYS
from torchdrop.study.comparison.plan import Plan
from torchdrop.training.reporter import Reporter

_SECONDS_TO_START = 10
_SECONDS_TO_REPORT = 5
_MARGIN = 1.15
"""Estimates come from a few steps, and runs that share a machine slow each other."""
_ENOUGH_SEEDS, _FEWEST_SEEDS, _MOST_SEEDS = 3, 2, 10


def time_for_runs(clock: Clock) -> float:
    """Return the seconds that are left, once those for the report are set aside."""
    return clock.left - _SECONDS_TO_REPORT


def wall_seconds(runs: Sequence[float], workers: float) -> float:
    """Estimate the time in which some workers do runs of these lengths."""
    return _SECONDS_TO_START + max(sum(runs) / workers, *runs) if runs else 0.0


def fit_into(
    plan: Plan,
    earlier: Plan | None,
    clock: Clock,
    seconds: Callable[[Plan], float],
    reporter: Reporter,
    *,
    may_grow: bool,
) -> Plan:
    """Return the largest part of a plan that fits the time, and say what it lacks.

    Args:
        earlier: The folder's plan, whose arms and seeds always stay.
        seconds: Estimates the time of a plan's unfinished runs.
        may_grow: Whether spare time may go to more seeds.

    Raises:
        TorchdropError: If a new comparison has no time for one method and two seeds.
    """
    first = plan.seeds[0]
    whole = replace(plan, seeds=list(range(first, first + _MOST_SEEDS))) if may_grow else plan
    for chosen in _ever_smaller(whole, earlier):
        if _MARGIN * seconds(chosen) <= time_for_runs(clock):
            break
    else:
        needed = clock.budget - time_for_runs(clock) + _MARGIN * seconds(chosen)
        if earlier is None:
            raise TorchdropError(
                f"--budget is too short: {len(chosen.arms)} arms with {len(chosen.seeds)} seeds "
                f"need about {duration(needed)}. Raise it, or shorten the runs with --limit or "
                "--max-steps."
            )
    left_out = [arm for arm in plan.arms if arm not in chosen.arms]
    if len(chosen.seeds) < len(plan.seeds):
        note = f"--budget had time for {len(chosen.seeds)} of {len(plan.seeds)} seeds."
        reporter.note(note)
        chosen = replace(chosen, notes=list(dict.fromkeys([*chosen.notes, note])))
    if left_out:
        reporter.note(f"--budget leaves out {', '.join(left_out)}.")
    return replace(chosen, left_out=[*plan.left_out, *left_out])


def _ever_smaller(plan: Plan, earlier: Plan | None) -> Iterator[Plan]:
    """Seeds go first, down to three, then the arms that were named last, and then a third seed."""
    fewest = len(earlier.seeds) if earlier else min(_FEWEST_SEEDS, len(plan.seeds))
    enough = max(fewest, min(_ENOUGH_SEEDS, len(plan.seeds)))
    for count in range(len(plan.seeds), enough - 1, -1):
        yield (plan := replace(plan, seeds=plan.seeds[:count]))
    fixed = {*ALWAYS, plan.baseline, *(earlier.arms if earlier else ())}
    optional = [arm for arm in plan.arms if arm not in fixed]
    for last in reversed(optional[0 if earlier else 1 :]):
        yield (plan := replace(plan, arms=[arm for arm in plan.arms if arm != last]))
    yield replace(plan, seeds=plan.seeds[:fewest])
