"""Applies ``--strength``: a factor on the method's rates, given or measured."""

from __future__ import annotations

import torchdrop as td
from torchdrop.errors import UnreachableGapError, warn
from torchdrop.training import distributed
from torchdrop.training.gap_metrics import GapMetrics
from torchdrop.training.setup import Setup

_BATCH_SIZE = 16


def set_strength(handle: td.Handle, setup: Setup) -> float | None:
    """Set the handle's strength and return it. Return None if none is asked for or has an effect.

    ``auto`` is measured on the same rows and masks each time, so a resumed run gets the same.
    """
    wanted = setup.settings.strength
    if wanted is None or not handle.sites:
        return None
    strength = _measure(setup) if wanted == "auto" else float(wanted)
    handle.strength = distributed.from_writer(strength)  # each process draws other masks
    return handle.strength


def _measure(setup: Setup) -> float:
    probe = GapMetrics(setup.task_model, setup.splits["train"], min(setup.batch_size, _BATCH_SIZE))
    try:
        return probe.calibrated_strength()
    except UnreachableGapError:
        advice = "Give --strength a number"
        if setup.probe is None and setup.task_model.probe_problem() is None:
            advice += ", or pass --head probe, since noise costs a random head nothing"
        warn(
            "--strength auto found no strength at which the noise raises the loss as far as it "
            f"should, so the rates stay as they are. {advice}."
        )
        return 1.0
