"""Checks on the first real passes, for what the structure alone cannot promise."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from torchdrop.engine import autograd, randomness
from torchdrop.engine.anatomy.ends import head_candidates
from torchdrop.engine.anatomy.parts import Part
from torchdrop.engine.layout import Layout
from torchdrop.engine.method.objective import Run
from torchdrop.engine.method.sites import Site
from torchdrop.engine.stage import Stage
from torchdrop.engine.trees import tensors_in
from torchdrop.errors import TorchdropError, TorchdropWarning


def warn(message: str) -> None:
    warnings.warn(message, TorchdropWarning, stacklevel=3)


def _note_call(calls: list[Any], part: Part, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    output = forward(*args, **kwargs)
    calls.append((part, output))
    return output


class Watch:
    """Watches one layout until each check has been made once. After that it costs nothing."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.true_head: Part | None = None
        """Set when the last linear layer to run is not the one that was guessed."""
        # An expert that no token was routed to is rightly idle.
        self._unproven = [s for s in layout.sites if not s.is_own and "expert" not in s.path]
        self._calls: list[tuple[Part, Any]] = []
        self._own_layer_drop = layout.anatomy.own.layer_drops
        # Where the model skips layers by itself, a site may be idle by chance.
        skips = any(knob.value > 0 for knob in self._own_layer_drop)
        self._patience = 50 if skips and not layout.objective._head_only else 1
        self._unchecked = set() if layout.changes_nothing else {"dense", "noisy", "head"}

    @contextmanager
    def observing(self, stage: Stage, run: Run, progress: float) -> Iterator[None]:
        check = "noisy" if run.noisy else "dense"
        model = self.layout.anatomy.model
        # A lazy module draws its first weights in its first pass.
        due = check in self._unchecked and not any(map(is_lazy, model.parameters()))
        before = randomness.states(model) if due else None
        self._trace_head(stage)
        yield
        if self.true_head is not None:
            return
        warned = run.noisy and self._check_sites(progress)
        if before is not None and not warned:
            drew = randomness.drew_since(model, before)
            if run.noisy:
                self._check_noisy(drew, progress)
            else:
                self._check_dense(drew)

    def _trace_head(self, stage: Stage) -> None:
        self._calls = []
        if "head" in self._unchecked and self.layout.head_site is not None:
            anatomy = self.layout.anatomy
            ends = head_candidates(anatomy.root, anatomy.layers)
            for part in [*ends, *(layer.part for layer in anatomy.layers[-1:])]:
                if part is not anatomy.root:
                    stage.wrap(part.module, partial(_note_call, self._calls, part), replay=False)

    def confirm_head(self, outcome: Any) -> None:
        """The head is the last linear layer to run, of those that the loss depends on."""
        calls, self._calls = self._calls, []
        self._unchecked.discard("head")
        if not calls:
            return
        graph, head = set(autograd.graph_below(outcome)), self.layout.anatomy.head
        nodes = [(part, next(tensors_in(output), Tensor()).grad_fn) for part, output in calls]
        used = [part for part, node in nodes if node is None or node in graph]
        if used and used[-1].features:
            self.true_head = None if used[-1] is head else used[-1]
        elif head is not None and head not in used and any(part is head for part, _ in calls):
            problem = (
                f"The loss does not depend on {head.path!r}, the last linear layer of "
                f"{self.layout.anatomy.name}, so dropout before it does nothing."
            )
            if self.layout.objective._head_only:
                raise TorchdropError(f"{problem} Name another with target=, or use MoReDrop.")
            warn(f"{problem} To accept that, leave it out with exclude=.")

    def _check_sites(self, progress: float) -> bool:
        self._patience -= 1
        due = [site for site in self._unproven if site.rate(progress) > 0]
        idle = [site for site in due if not site.fired]
        if idle and self._patience > 0:
            return False
        if idle and self.layout.objective._head_only:
            raise TorchdropError(
                f"{type(self.layout.objective).__name__} drops at {idle[0].path!r}, but the "
                "training step never called that module. Name the last linear layer with "
                "target=, or, under a trainer that bypasses the head, such as TRL's, use MoReDrop."
            )
        if due:
            self._unproven = [site for site in self._unproven if site not in due]
        if idle:
            warn(_never_fired(idle))
        return bool(idle)

    def _check_noisy(self, drew: bool, progress: float) -> None:
        layout = self.layout
        if layout.sites and not any(site.rate(progress) > 0 for site in layout.sites):
            return
        if not drew and not layout.sites:
            raise TorchdropError(
                f"{type(layout.objective).__name__} compares sub-models, but nothing dropped in "
                f"{layout.anatomy.name}. Add a noise, and check that model.train() was called."
            )
        self._unchecked.remove("noisy")
        if not drew:
            warn(
                f"Nothing dropped in a training pass of {layout.anatomy.name}: the rates that "
                "were set belong to parts that did not run, or that are in eval mode. Call "
                "model.train(), or say where to drop with target=."
            )

    def _check_dense(self, drew: bool) -> None:
        self._unchecked.remove("dense")
        # Models with a layer drop of their own toss its coin even at rate 0.
        if drew and not self._own_layer_drop:
            warn(
                f"The dense pass of {self.layout.anatomy.name} drew random numbers: it has noise "
                "that torchdrop cannot turn off, which adds to the gap between passes. If that is "
                "sampling (timesteps, augmentations, a VAE's noise), draw it outside the pass and "
                "hand it in. If it is dropout, make it an nn.Dropout."
            )


def _never_fired(idle: list[Site]) -> str:
    shown = ", ".join(f"{site.method} at {site.path or 'the input'!r}" for site in idle[:3])
    more = f" and {len(idle) - 3} more" if len(idle) > 3 else ""
    cause = (
        "Those modules did not run as torchdrop expected: leave them out with exclude=, or name "
        "the right ones with target=."
        if all(site.part.module.training for site in idle)
        else "Those modules are in eval mode: call model.train(), or leave them out with exclude=."
    )
    return f"{len(idle)} site(s) never fired in a training step: {shown}{more}. {cause}"
