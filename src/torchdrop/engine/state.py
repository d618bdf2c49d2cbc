"""Everything that lasts between the steps of one model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from torchdrop.engine import autograd
from torchdrop.engine.anatomy import Anatomy
from torchdrop.engine.labels import Labelling, LossFn
from torchdrop.engine.layout import Layout
from torchdrop.engine.method.noise import Noise
from torchdrop.engine.method.objective import Objective
from torchdrop.engine.method.rates import Schedule
from torchdrop.engine.switch import Switch
from torchdrop.engine.tripwires import Tripwire, tripwires
from torchdrop.engine.watch import Watch, warn
from torchdrop.errors import TorchdropError

# Steps without progress before a warning: if it was never set, and if it is set but stays at 0.
_UNSET_PATIENCE, _STUCK_PATIENCE = 10, 1000


class State:
    """Holds no closure once pickled or copied: a copy finds its own sites again."""

    def __init__(self, layout: Layout, noises: Sequence[Noise], loss_fn: LossFn | None) -> None:
        self.model = layout.anatomy.model
        self.noises = tuple(noises)
        self.objective: Objective = layout.objective
        self.labelling = Labelling(loss_fn)
        self.switch = Switch()
        self.progress = 0.0
        self.progress_was_set = False
        self.memory: dict[str, Any] = {}
        self.metrics: dict[str, Tensor | float] = {}
        self.head_path: str | None = None
        self.loss_is_confirmed = False
        self.honours_items: bool | None = None
        """Whether the model divides its loss by ``num_items_in_batch``, once that is known."""
        self._steps = 0
        self._warned: set[str] = set()
        self._tripwire = Tripwire(self._trip)
        self._wires: list[RemovableHandle] = []
        self._watch: Watch | None = None
        self._adopt(layout)

    def __getstate__(self) -> dict[str, Any]:
        if self.switch.open:
            raise TorchdropError(
                "The model cannot be copied or pickled during a pass, since the copy would keep "
                "that pass's rates. Do it outside handle.dense(), handle.noisy() and handle.loss()."
            )
        return vars(self) | {"_watch": None, "switch": Switch()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._tripwire.report = self._trip

    @property
    def watch(self) -> Watch:
        """The watch over the layout, which is found again if the model's modules were swapped."""
        watch = self._watch
        if watch is not None and self.switch.open:
            return watch
        if watch is not None and watch.layout.anatomy.is_current():
            return watch
        self.switch.settle()
        layout = Layout(Anatomy(self.model, self.head_path), self.noises, self.objective)
        if layout.problems:
            problems = "\n".join(layout.problems)
            raise TorchdropError(f"The model changed after td.apply, and now:\n{problems}")
        return self._adopt(layout)

    @property
    def layout(self) -> Layout:
        return self.watch.layout

    def move_head(self, path: str | None) -> None:
        if path != self.head_path:
            self.head_path, self._watch = path, None

    def _adopt(self, layout: Layout) -> Watch:
        self.cut_wires()
        self._wires = [
            module.register_forward_pre_hook(self._tripwire) for module in tripwires(layout)
        ]
        self._watch = Watch(layout)
        return self._watch

    def cut_wires(self) -> None:
        while self._wires:
            self._wires.pop().remove()

    def _trip(self, module: nn.Module) -> None:
        bypassed = self.switch.at_rest and module.training and self.model.training
        if bypassed and self.learns():
            raise TorchdropError(
                f"{type(module).__name__} ran in training outside a call to the "
                f"{type(self.model).__name__} that torchdrop was applied to, so the method would "
                "be lost. Call model(...) and not model.forward(...) or a part of it, or wrap the "
                "step: loss = handle.loss(lambda: my_loss(model, batch)). To run a part without "
                "the method, use `with handle.dense():`."
            )

    def learns(self) -> bool:
        """False for a frozen copy, such as a teacher or a target network."""
        return torch.is_grad_enabled() and any(p.requires_grad for p in self.model.parameters())

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)

    def expect_no_training(self, output: Any, since: int) -> None:
        """Warn if an output that was computed in eval mode is back-propagated."""

        def check() -> None:
            if autograd.backward_is_training():
                self.warn_once(
                    f"A loss was back-propagated with {type(self.model).__name__} in eval mode, "
                    "so nothing dropped. Call model.train() first: from_pretrained returns a "
                    "model in eval mode, and Lightning leaves it so."
                )

        if self.noises or self.objective._regularises:
            autograd.on_backward(output, check, since=since)

    def count_step(self) -> None:
        self._steps += 1
        patience = _STUCK_PATIENCE if self.progress_was_set else _UNSET_PATIENCE
        stuck = self._steps == patience and self.progress == 0
        if stuck and any(isinstance(site.setting, Schedule) for site in self.layout.sites):
            self.warn_once(
                f"A rate follows a Schedule, but progress is still 0 after {patience} steps. Set "
                "handle.progress in your loop, or add torchdrop.callbacks.TrainerCallback or "
                "LightningCallback."
            )
