"""``td.calibrate``: chooses the strength of the noise by the loss that it costs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from itertools import cycle, islice
from statistics import fmean
from typing import Any

from torch import nn

from torchdrop.applying import handle_of
from torchdrop.diagnostics.evaluating import call_on, evaluating
from torchdrop.engine.handle import Handle
from torchdrop.engine.loss.outputs import loss_of
from torchdrop.engine.method import validate
from torchdrop.engine.method.sites import HIGHEST_SCALED_RATE
from torchdrop.engine.patching import randomness
from torchdrop.errors import TorchdropError, UnreachableGapError

_PASSES = 8
"""Sub-models for each strength that is tried, and the most batches that are read."""
_TOLERANCE, _MOST_TRIES = 0.05, 12


def calibrate(model: nn.Module, batches: Iterable[Any], gap: float = 0.5) -> float:
    """Set ``handle.strength`` so that the sub-models' mean loss exceeds the dense loss by ``gap``.

    >>> td.apply(model, td.UniDrop(), td.MoReDrop())
    >>> strength = td.calibrate(model, loader)

    It changes no weight, running statistic or random stream.

    Args:
        model: A model that ``td.apply`` was called on.
        batches: Labelled batches, of which the first eight are used. Each is a dict of keyword
            arguments, a tuple of positional ones, or under ``loss_fn=`` an (inputs, labels) pair.

    Returns:
        The strength.

    Raises:
        TorchdropError: If the model gives no loss on the batches, or no strength gives that gap,
            as on an untrained model. The strength is then unchanged.
    """
    validate.number("calibrate", "gap", gap, 0)
    handle = handle_of(model)
    state, before = handle._state, handle.strength
    with evaluating(model), randomness.forked(model):
        chosen = [batches] if isinstance(batches, Mapping) else list(islice(batches, _PASSES))
        if not chosen:
            raise TorchdropError("td.calibrate needs at least one batch, and got none.")
        try:
            state.set_strength(1.0)
            highest = max((site.rate for site in handle.sites), default=0.0)
            if highest == 0:
                raise UnreachableGapError(
                    "There is no strength to calibrate: the applied methods set no rate above 0 "
                    "at this point of training. Give one, as in MoReDrop(p=0.1), or add a noise."
                )
            most = max(HIGHEST_SCALED_RATE / highest, 1.0)
            before = _search(_gap_function(model, handle, chosen), gap, most)
        finally:
            state.set_strength(before)
    return before


def _loss(model: nn.Module, handle: Handle, batch: Any) -> float:
    if handle._state.labels.loss_fn is not None and isinstance(batch, tuple | list):
        output = model(*batch[:-1], labels=batch[-1])
    else:
        output = call_on(model, batch)
    loss = loss_of(output)
    if loss is None:
        raise TorchdropError(
            f"td.calibrate needs a loss, and {type(model).__name__} returned none. Give it batches "
            "with labels, and pass loss_fn= to td.apply if the model computes no loss itself."
        )
    return float(loss.float().mean())


def _gap_function(model: nn.Module, handle: Handle, batches: list[Any]) -> Callable[[float], float]:
    with handle.dense():
        dense = [_loss(model, handle, batch) for batch in batches]
    if not all(map(math.isfinite, dense)):
        raise TorchdropError(
            "td.calibrate got a loss that is NaN or infinite. Give it batches that have labels."
        )

    def gap_at(strength: float) -> float:
        handle._state.set_strength(strength)
        gaps = []
        # The same seeds at every strength make the gap a smooth function of it.
        for seed, (batch, loss) in enumerate(
            islice(cycle(zip(batches, dense, strict=True)), _PASSES)
        ):
            with randomness.seeded(model, seed), handle.noisy():
                gaps.append(_loss(model, handle, batch) - loss)
        mean = fmean(gaps)
        return math.inf if math.isnan(mean) else mean

    return gap_at


def _search(gap_at: Callable[[float], float], wanted: float, most: float) -> float:
    """Bracket the strength from 1 outwards, since the gap may level off, and then narrow it."""
    tried = {1.0: gap_at(1.0)}
    while max(tried.values()) < wanted * (1 - _TOLERANCE):
        if (strongest := max(tried)) >= most:
            raise UnreachableGapError(
                f"The gap cannot reach {wanted:g}: it is at most {max(tried.values()):.2g}, with "
                f"rates up to {HIGHEST_SCALED_RATE}. An untrained model has nothing to lose to "
                "noise. Train it, or its head, for a while first, or ask for a smaller gap."
            )
        stronger = min(2 * strongest, most)
        tried[stronger] = gap_at(stronger)
    if tried[1.0] > wanted * (1 + _TOLERANCE):
        tried[0.0] = gap_at(0.0)
        if tried[0.0] > wanted * (1 + _TOLERANCE):
            raise UnreachableGapError(
                f"The gap cannot come down to {wanted:g}: the model's own noise alone gives "
                f"{tried[0.0]:.2g}. Add td.Dropout, so that the strength scales that too, or ask "
                "for a larger gap."
            )
    while True:
        best = min(tried, key=lambda strength: abs(tried[strength] - wanted))
        if abs(tried[best] - wanted) <= _TOLERANCE * wanted or len(tried) >= _MOST_TRIES:
            return best
        high = min(strength for strength, gap in tried.items() if gap > wanted)
        low = max(strength for strength in tried if strength < high)
        share = (wanted - tried[low]) / (tried[high] - tried[low])
        middle = low + (high - low) * min(max(share, 0.25), 0.75)
        tried[middle] = gap_at(middle)
