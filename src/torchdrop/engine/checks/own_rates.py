"""Confirms what the rate attributes in the user's own code mean, when their module first runs.

An attribute is found by its name, which cannot tell a drop probability from a keep probability, or
from a number that is no rate at all. A few dry runs on the module's real input can.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from torchdrop.engine.anatomy.own_noise import MASK_DRAWS, Meaning, RateAttribute, possible_rates
from torchdrop.engine.anatomy.parts import Part
from torchdrop.engine.checks.noise_calls import NoiseCalls
from torchdrop.engine.patching import randomness
from torchdrop.engine.patching.patch import Patch
from torchdrop.engine.placement import Placement
from torchdrop.engine.tensors import tensors_in
from torchdrop.engine.torch_internals import map_tensors, uncompiled
from torchdrop.errors import TorchdropError

_Values = dict[RateAttribute, float]
_MOST_RUNS = 27


class _Experiment:
    """Dry runs of one module on one input, with the modules inside it in eval mode.

    Attributes:
        drew: Whether the latest run drew random numbers.
        draws_when_off: Whether the module draws them at a rate of 0 too, to no effect.
        unexplained: The calls of torch's dropouts whose rate was no attribute's.
        has_fixed_mask: Whether it draws a dropout mask by hand, at a rate that is no attribute's.
    """

    def __init__(self, patch: Patch, part: Part, arguments: Any) -> None:
        self._patch, self._module, self._arguments = patch, part.module, arguments
        self.drew = self.draws_when_off = self.has_fixed_mask = False
        self.unexplained: set[tuple[float, bool]] = set()

    def run(self, values: _Values, training: bool = True) -> tuple[Tensor | None, NoiseCalls]:
        """Return the main output, or None after an error, and the noise that was asked for."""
        module, mode = self._module, NoiseCalls()
        before = {rate: rate.value for rate in values}
        with self._patch.dry_run(module, isolated=True):
            args, kwargs = map_tensors(Tensor.clone, self._arguments)
            for inner in module.modules():
                inner.training = training and inner is module
            states = randomness.states(module)
            try:
                _assign(values)
                with mode:
                    outputs = tensors_in(module.forward(*args, **kwargs))
            except Exception:  # such as a division by a keep probability of 0
                outputs = []
            finally:
                _assign(before)
            self.drew = randomness.drew_since(module, states)
        is_random = self.drew and not training
        floats = [x for x in outputs if x.is_floating_point() and not is_random]
        return next(iter(floats), None), mode

    def meanings(
        self, rates: list[RateAttribute], unnamed: list[RateAttribute]
    ) -> Iterator[tuple[RateAttribute, Meaning]]:
        """Tell each attribute's meaning by the rate that torch gets, or else by the output.

        Of the ``unnamed`` ones, only those count that go into a hand-made mask.
        """
        tried = {rate: 0.1 + index / 71 for index, rate in enumerate([*rates, *unnamed])}
        calls = self.run(tried)[1]
        self.unexplained, left = calls.rates, []

        def sets(rate: RateAttribute, mask: set[float]) -> bool:
            return any(math.isclose(min(n, 1 - n), tried[rate], rel_tol=0.01) for n in mask)

        self.has_fixed_mask = any(not any(sets(r, mask) for r in tried) for mask in calls.masks)
        for rate in rates:
            for meaning, p in ((Meaning.DROP, tried[rate]), (Meaning.KEEP, 1 - tried[rate])):
                if found := {call for call in self.unexplained if math.isclose(call[0], p)}:
                    self.unexplained -= found
                    yield rate, meaning
                    break
            else:
                left.append(rate)
        found_by_mask = [rate for rate in unnamed if any(sets(rate, mask) for mask in calls.masks)]
        # Apart, since a named attribute may only guard the mask, as in `if self.p > 0`.
        if found_by_mask:
            guards = {rate: rate.value or 0.5 for rate in left}
            yield from zip(found_by_mask, self._by_output(found_by_mask, guards), strict=True)
        if left:
            yield from zip(left, self._by_output(left, {}), strict=True)

    def _by_output(self, rates: list[RateAttribute], others: _Values) -> tuple[Meaning, ...]:
        """The first meanings under which a rate of 0 gives the output of eval mode."""
        wanted, _ = self.run({}, training=False)
        real, _ = self.run({})
        if real is None:
            return (Meaning.DROP,) * len(rates)
        choices = product((Meaning.DROP, Meaning.KEEP, Meaning.NO_RATE), repeat=len(rates))
        ranked = sorted(choices, key=lambda meanings: -meanings.count(Meaning.DROP))
        for meanings in ranked[:_MOST_RUNS]:
            pairs = zip(rates, meanings, strict=True)
            got, _ = self.run(
                others | {rate: meaning.stored(0.0, rate.value) for rate, meaning in pairs}
            )
            if got is None:
                continue
            if wanted is None or wanted.shape != real.shape:  # eval mode does something else
                if got.isfinite().all():
                    return meanings
            elif got.shape == wanted.shape and _is_close(got, wanted):
                self.draws_when_off = self.drew
                return meanings
        return (Meaning.UNKNOWN,) * len(rates)


def _is_close(first: Tensor, second: Tensor) -> bool:
    tolerance = 1e-4 if first.element_size() > 2 else 2e-2
    scale = float(second.nan_to_num(0, 0, 0).abs().max()) if second.numel() else 0.0
    return torch.allclose(first.float(), second.float(), 0, tolerance * scale, equal_nan=True)


def _assign(values: _Values) -> None:
    for rate, value in values.items():
        vars(rate.owner)[rate.name] = value


class OwnRates:
    """Confirms the attributes of each module once, before the module's first call goes on."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._unconfirmed: dict[Part, list[RateAttribute]] = {}
        for part in placement.view.root.walk():
            rates = (
                [rate for rate in placement.view.rates if rate.part is part]
                if part.is_own_code
                else []
            )
            if rates or (part.is_own_code and any(map(part.mentions, MASK_DRAWS))):
                self._unconfirmed[part] = rates

    def watch(self, patch: Patch, progress: float) -> None:
        """Have a pass confirm the attributes that it may set, before its patch is active."""
        sets_rates = self._placement.sites or not patch.own_dropout.enabled
        for part, rates in self._unconfirmed.items() if sets_rates else ():
            if not rates or not patch.rates.keys().isdisjoint(rates):
                call = partial(self._call, patch, part, progress)
                patch.wrap(part.module, call, in_backward=False, outermost=True)

    def _call(
        self, patch: Patch, part: Part, progress: float, forward: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        # Only a real call gives a lazy module its weights.
        if part in self._unconfirmed and not any(map(is_lazy, part.module.parameters())):
            self._confirm(patch, part, progress, (args, kwargs))
            forward = part.module.forward  # which may now have one more wrapper
        return forward(*args, **kwargs)

    @uncompiled
    def _confirm(self, patch: Patch, part: Part, progress: float, arguments: Any) -> None:
        rates, own = self._unconfirmed[part], self._placement.view.own_noise
        experiment, named = (
            _Experiment(patch, part, arguments),
            {(id(r.owner), r.name) for r in own.rates},
        )
        with patch.suspended():
            possible = possible_rates(part) if any(map(part.mentions, MASK_DRAWS)) else []
            unnamed = [rate for rate in possible if (id(rate.owner), rate.name) not in named]
            for rate, meaning in list(experiment.meanings(rates, unnamed)):
                rate.meaning = meaning
            own.draws_when_off |= experiment.draws_when_off
            found = [rate for rate in unnamed if rate.meaning is not Meaning.NO_RATE]
            if experiment.has_fixed_mask:  # only the module's mode turns that off
                found.append(
                    RateAttribute(part, part.path, part.module, "training", True, Meaning.UNKNOWN)
                )
            for rate in found:
                own.add_rate(rate)
                if not patch.own_dropout.enabled:
                    patch.set_rate(rate, 0.0)
            if found:
                rates += found
                self._placement.take_in(part, patch, progress)
            # The module computes a rate from its attribute, so the call itself must be changed.
            if experiment.unexplained and part not in own.hard_coded:
                elementwise = any(is_plain for _, is_plain in experiment.unexplained)
                self._placement.add_observed_dropout(part, (), elementwise, patch, progress)
        for rate in rates:
            if rate.meaning is Meaning.UNKNOWN and patch.rates.get(rate):
                raise TorchdropError(
                    f"The rate of the dropout at {rate.path or part.class_name!r} of "
                    f"{self._placement.view.name} cannot be set: no attribute of {part.class_name} "
                    "acts as the probability of an ordinary dropout. Leave that module out with "
                    "exclude= or target=, or give it an nn.Dropout."
                )
        del self._unconfirmed[part]
