"""Shares a time budget out between the search and the final model."""

from __future__ import annotations

import math
from dataclasses import dataclass

from torchdrop.errors import TorchdropError

_FOLDS, _MOST_HELD_OUT_ROWS, _FEWEST_HELD_OUT_ROWS = 5, 1000, 50
FEWEST_UPDATES = 30
"""A shorter trial says nothing about a recipe."""
_RUNS_FOR_EACH_FOLD = 7
"""A further fold is used for each so many runs that fit into the search."""
FINAL_SHARE = 0.7
"""The most of the time that is set aside for training the final model."""
_SCORING_SHARE, _SEARCH_WITHOUT_PROBE = 0.04, 0.25
_DEAREST_SHARE = 0.55
MARGIN = 1.2
"""Estimates are multiplied by this, since a final model that is late is lost."""


@dataclass(frozen=True)
class ModelProfile:
    """What a short test showed of one model on this data and hardware. Times are in seconds.

    Attributes:
        no_probe: Why the model has no frozen step, if it has none.
        lr: The usual learning rate.
        updates: The usual number of updates, on all rows.
        methods: The methods that fit it.
    """

    no_probe: str | None
    lr: float
    updates: int
    methods: list[str]
    load_seconds: float
    update_seconds: float
    row_seconds: float
    """The time to predict one row."""
    download_seconds: float = 0.0
    probe_temperature: float = 1.0


@dataclass(frozen=True)
class Plan:
    """How the trials are run. It is fixed at the start, so that all trials can be compared.

    Attributes:
        folds: The parts that the training rows are dealt into.
        depth: How many of those a recipe is scored on, if it stays ahead.
        share_of_updates: The share of its usual updates that a trial gets. With 0, there is no
            time for trials.
    """

    folds: int
    depth: int
    share_of_updates: float

    @property
    def shortens_trials(self) -> bool:
        return self.share_of_updates < (self.folds - 1) / self.folds


def speed_up(cores: int) -> float:
    """Roughly how much faster a run is on several times its worker's threads."""
    return min(cores, 8) ** 0.6


def check_budget(profile: ModelProfile, rows: int, left: float, workers: int) -> None:
    """Refuse a budget in which ``rows`` cannot pass through the model once, or it cannot train."""
    needed = 2 * profile.load_seconds + rows * profile.row_seconds / speed_up(workers)
    if profile.no_probe:
        needed += FEWEST_UPDATES * profile.update_seconds / speed_up(workers)
    if needed > left:
        raise TorchdropError(
            f"The budget is too small for the first step, which needs about {math.ceil(needed)} "
            f"second(s) here, with {max(left, 0):.0f} left. Pass --budget "
            f"{math.ceil(3 * needed / 60) + 1}m or more, or use --limit or a smaller --model."
        )


def make_plan(
    profile: ModelProfile, rows: int, left: float, workers: int, dearest: float = 1.0
) -> Plan:
    """Plan trials on ``rows`` labelled rows, with ``left`` seconds for them and the final model.

    ``dearest`` is the cost of the last step's first guess, in plain runs. Fewer folds are used if
    that lets it be tried.
    """
    affordable = _SCORING_SHARE * left / max(profile.row_seconds, 1e-9)
    held_out = max(_FEWEST_HELD_OUT_ROWS, min(_MOST_HELD_OUT_ROWS, affordable))
    folds = max(_FOLDS, math.ceil(rows / held_out))
    training = profile.updates * profile.update_seconds
    final = MARGIN * training
    if profile.no_probe and final / speed_up(workers) > _SEARCH_WITHOUT_PROBE * left:
        return Plan(folds, 1, 0.0)  # a model that is far from trained gains most from time
    search = left - min(final, FINAL_SHARE * left)
    overhead = profile.load_seconds + rows / folds * profile.row_seconds
    share = min((folds - 1) / folds, (search / 2 / MARGIN - overhead) / training)
    if share * profile.updates < min(FEWEST_UPDATES, profile.updates / 2):
        return Plan(folds, 1, 0.0)
    runs = workers * search / (share * training + overhead)
    enough = math.ceil(_MOST_HELD_OUT_ROWS / 2 / (rows / folds))
    depth = max(1, min(folds, enough, int(runs // _RUNS_FOR_EACH_FOLD)))
    for_dearest = _DEAREST_SHARE * (left - dearest * training)
    dearest_folds = int(for_dearest / (dearest * share * training + overhead))
    return Plan(folds, min(depth, max(2, dearest_folds)) if dearest > 1 else depth, share)
