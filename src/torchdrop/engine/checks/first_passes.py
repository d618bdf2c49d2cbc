"""Checks what the first real passes do against what was found in the model's structure."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from torchdrop.engine.anatomy.ends import head_candidates
from torchdrop.engine.anatomy.parts import Part
from torchdrop.engine.checks.hidden_dropout import HiddenDropoutFinder
from torchdrop.engine.method.rates import peak_rate
from torchdrop.engine.method.sites import Site
from torchdrop.engine.patching import randomness
from torchdrop.engine.patching.patch import Patch
from torchdrop.engine.placement import Placement
from torchdrop.engine.tensors import tensors_in
from torchdrop.engine.torch_internals import graph_below
from torchdrop.errors import TorchdropError, warn

# Where the model skips layers by itself, a site may be idle by chance for this many passes.
_PASSES_WITH_OWN_LAYER_DROP = 50


def _record_call(calls: list[Any], part: Part, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    output = forward(*args, **kwargs)
    calls.append((part, output))
    return output


class FirstPassChecks:
    """Makes each check once for a placement. After that they cost nothing.

    Attributes:
        pending: The values of ``Pass.noisy`` for which ``watching`` still has something to check.
        has_stepped: Whether a whole step has run eagerly, so that the next may be recorded.
        found_dropout: Whether the last search found a hidden dropout.
        must_repeat: Whether it found one too late to control it.
        true_head: Set if the last linear layer to run is not the one that was guessed.
    """

    def __init__(self, placement: Placement) -> None:
        self.true_head: Part | None = None
        self.found_dropout = self.must_repeat = self.has_stepped = False
        self._placement, self._view = placement, placement.view
        # An expert that no token was routed to is rightly idle.
        self._unproven = [
            site
            for site in placement.sites
            if not site.is_own_noise
            and "expert" not in site.path
            and site.scale * peak_rate(site.p) > 0
        ]
        self._unchecked = set() if placement.changes_nothing else {"dense", "noisy", "head"}
        self.pending = set() if placement.changes_nothing else {False, True}
        self._searched = dict.fromkeys(product((False, True), repeat=2), False)
        self._calls: list[tuple[Part, Any]] = []
        self._noisy_passes = 0
        modules = (part.module for part in self._view.parts.values())
        self._has_fused_attention = any(isinstance(m, nn.MultiheadAttention) for m in modules)
        self._skips_layers = any(rate.value > 0 for rate in self._view.own_noise.layer_drops)

    def has_searched(self, own_noise: bool) -> bool:
        """Whether a training pass, with or without the model's own noise, has been searched."""
        return self._searched[own_noise, True]

    @contextmanager
    def finding_dropout(self, patch: Patch, progress: float) -> Iterator[None]:
        """Look for hidden dropout, once with the model's own noise on and once with it off."""
        case = (patch.own_dropout.enabled, self._view.root.module.training)
        self.found_dropout = self.must_repeat = False
        # The search would turn off the fused attention of dense eval mode, and change its rounding.
        if self._searched[case] or (not any(case) and self._has_fused_attention):
            yield
            return
        finder = HiddenDropoutFinder(self._placement, patch, progress)
        with finder:
            yield
        patch.own_dropout.observer, self.must_repeat = None, finder.must_repeat
        self.found_dropout = finder.found
        self._searched[case] = True

    @contextmanager
    def watching(self, patch: Patch, noisy: bool, progress: float) -> Iterator[None]:
        """Check one pass of a training step. Enter it before the patch is active."""
        model = self._view.root.module
        kind = "noisy" if noisy else "dense"
        # A lazy module draws its first weights in its first pass.
        due = kind in self._unchecked and not any(map(is_lazy, model.parameters()))
        before = randomness.states(model) if due else None
        self._trace_head(patch)
        self.must_repeat = False
        yield
        if self.true_head is not None or self.must_repeat:
            return
        warned = noisy and self._check_sites(progress, patch.own_dropout.enabled)
        if before is not None and not warned:
            drew = randomness.drew_since(model, before)
            if noisy:
                self._check_noisy(drew or randomness.may_draw_unseen(model), progress)
            else:
                self._check_dense(drew)
        if kind not in self._unchecked and not (noisy and self._unproven):
            self.pending.discard(noisy)

    def _trace_head(self, patch: Patch) -> None:
        self._calls, view = [], self._view
        if "head" in self._unchecked and self._placement.head_site is not None:
            ends = head_candidates(view.root, view.layers)
            for part in [*ends, *(layer.part for layer in view.layers[-1:])]:
                if part is not view.root:
                    record = partial(_record_call, self._calls, part)
                    patch.wrap(part.module, record, in_backward=False)

    def confirm_head(self, outputs: Any) -> None:
        """The head is the last linear layer to run, of those that the loss depends on."""
        calls, self._calls = self._calls, []
        self._unchecked.discard("head")
        if not calls:
            return
        graph, head = set(graph_below(tensors_in(outputs))), self._view.head
        nodes = [(part, [*tensors_in(output), Tensor()][0].grad_fn) for part, output in calls]
        used = [part for part, node in nodes if node is None or node in graph]
        if used and used[-1].features:
            self.true_head = None if used[-1] is head else used[-1]
        elif head is not None and head not in used and any(part is head for part, _ in calls):
            problem = (
                f"The loss does not depend on {head.path!r}, the last linear layer of "
                f"{self._view.name}, so dropout before it does nothing."
            )
            if (site := self._placement.head_site) and site.required:
                raise TorchdropError(f"{problem} Name another with target=, or use MoReDrop.")
            warn(f"{problem} To accept that, leave it out with exclude=.")

    def _check_sites(self, progress: float, own_noise: bool) -> bool:
        """Warn of sites that did not act, and return whether it did so."""
        self._noisy_passes += 1
        due = [site for site in self._unproven if site.rate(progress) > 0]
        idle = [site for site in due if not site.fired]
        by_chance = self._skips_layers and own_noise
        if idle and by_chance and self._noisy_passes < _PASSES_WITH_OWN_LAYER_DROP:
            return False
        if required := [site for site in idle if site.required]:
            raise TorchdropError(
                f"{required[0].noise_name} drops at {required[0].path!r}, but the training step "
                "never called that module. Name the right one with target=, or, under a trainer "
                "that bypasses the head, such as TRL's, use MoReDrop."
            )
        if due:
            self._unproven = [site for site in self._unproven if site not in due]
        if idle:
            warn(_never_fired(idle))
        return bool(idle)

    def _check_noisy(self, drew: bool, progress: float) -> None:
        sites = self._placement.sites
        if sites and not any(site.rate(progress) > 0 for site in sites):
            return
        if not drew and not sites:
            raise TorchdropError(
                f"{type(self._placement.objective).__name__} compares sub-models, but nothing "
                f"dropped in {self._view.name}. Add a noise, and check that model.train() was "
                "called."
            )
        self._unchecked.remove("noisy")
        if not drew:
            warn(
                f"Nothing dropped in a training pass of {self._view.name}: the rates that "
                "were set belong to parts that did not run, or that are in eval mode. Call "
                "model.train(), or say where to drop with target=."
            )

    def _check_dense(self, drew: bool) -> None:
        self._unchecked.remove("dense")
        if drew and not self._view.own_noise.draws_when_off:
            warn(
                f"The dense pass of {self._view.name} drew random numbers: it has noise "
                "that torchdrop cannot turn off, which adds to the gap between passes. If that is "
                "sampling (timesteps, augmentations, a VAE's noise), draw it outside the pass and "
                "hand it in. If it is dropout, make it an nn.Dropout."
            )


def _never_fired(idle: list[Site]) -> str:
    shown = ", ".join(
        f"{site.noise_name.lower()} at {site.path or 'the input'!r}" for site in idle[:3]
    )
    more = f" and {len(idle) - 3} more" if len(idle) > 3 else ""
    cause = (
        "Those modules did not run as torchdrop expected: leave them out with exclude=, or name "
        "the right ones with target=."
        if all(site.part.module.training for site in idle)
        else "Those modules are in eval mode: call model.train(), or leave them out with exclude=."
    )
    return f"{len(idle)} site(s) never fired in a training step: {shown}{more}. {cause}"
