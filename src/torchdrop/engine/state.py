"""The state of the methods on one model, kept between training steps."""

from __future__ import annotations

from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from torchdrop.engine.anatomy.view import ModelView
from torchdrop.engine.checks.bypass import BypassHook, modules_to_hook
from torchdrop.engine.checks.first_passes import FirstPassChecks
from torchdrop.engine.checks.own_rates import OwnRates
from torchdrop.engine.checks.reference import ReferenceCalls
from torchdrop.engine.checks.training_loop import LoopChecks
from torchdrop.engine.loss.labels import LabelReader, LossFn
from torchdrop.engine.method.objective import Pass
from torchdrop.engine.patching.backward_order import BackwardOrder
from torchdrop.engine.patching.lock import ModelLock
from torchdrop.engine.patching.patch import Patch, PatchSwitch
from torchdrop.engine.placement import Placement
from torchdrop.engine.recording import is_recorded, refuse_recording
from torchdrop.engine.torch_internals import COMPILES_PATCHES, fixed_when_compiled, inlined_or_eager
from torchdrop.errors import TorchdropError

# The attributes of a state in a pickle of format 1, and their names now.
_RENAMED = {"labelling": "labels", "_tripwire": "_bypass_hook", "_wires": "_bypass_handles"}
_NEEDS_EAGER_STEP = (
    "The first step checks the model in Python. Run one without compiling or capturing it, "
    "and another after you swap a module."
)
_TRANSIENT = (
    "switch",
    "lock",
    "first_passes",
    "own_rates",
    "references",
    "backward_order",
    "_placement",
    "_progress_tensor",
)


class State:
    """Per-model state. A copy or a pickle leaves out the placement, and builds its own.

    Attributes:
        memory: The objective's state between steps.
        site_memory: Each site's, by its kind and module. Those outlast a new placement.
        head_path: The last linear layer, if a pass showed that the guess was wrong.
        is_copy_of_learner: Whether the model was copied from one that had weights to train.
    """

    _progress_tensor: Tensor | None = None

    def __init__(self, placement: Placement, loss_fn: LossFn | None) -> None:
        self.model = placement.view.root.module
        self.noises, self.objective = placement.noises, placement.objective
        self.labels = LabelReader(loss_fn)
        self.progress, self.strength = 0.0, 1.0
        self.shortcuts, self.is_copy_of_learner = placement.view.shortcuts, False
        self.memory: dict[str, Any] = {}
        self.site_memory: dict[tuple[str, nn.Module], dict[str, Any]] = {}
        self.metrics: dict[str, Tensor | float] = {}
        self.head_path: str | None = None
        self.loop_checks = LoopChecks()
        self.switch, self.lock = PatchSwitch(self.model), ModelLock()
        self.backward_order = BackwardOrder()
        self._bypass_hook = BypassHook()
        self._bypass_hook.arm(self.model, self.switch)
        self._bypass_handles: list[RemovableHandle] = []
        self._placement: Placement | None = None
        self._set_placement(placement)

    def __getstate__(self) -> dict[str, Any]:
        if self.switch.active is not None:
            raise TorchdropError(
                "The model cannot be copied or pickled during a pass, since the copy would keep "
                "that pass's rates. Do it outside handle.dense(), handle.noisy() and handle.loss()."
            )
        state = {name: value for name, value in vars(self).items() if name not in _TRANSIENT}
        return state | {"is_copy_of_learner": any(p.requires_grad for p in self.model.parameters())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.site_memory, self.loop_checks, self.strength = {}, LoopChecks(), 1.0
        self.shortcuts, self.is_copy_of_learner = None, False
        self.loop_checks.progress_was_set = state.get("progress_was_set", False)
        vars(self).update({_RENAMED.get(name, name): value for name, value in state.items()})
        self.switch, self.lock, self._placement = PatchSwitch(self.model), ModelLock(), None
        self.backward_order = BackwardOrder()
        self._bypass_hook.arm(self.model, self.switch)

    def placement(self) -> Placement:
        """The current placement. It is built again if a module was swapped, as peft does."""
        found = self._placement
        if found is not None and (self.switch.open or found.view.is_current()):
            return found
        refuse_recording(_NEEDS_EAGER_STEP)
        self.switch.restore()
        view = ModelView(self.model, self.head_path, self.shortcuts)
        found = Placement(view, self.noises, self.objective)
        if found.problems:
            problems = "\n".join(found.problems)
            raise TorchdropError(f"The model changed after td.apply, and now:\n{problems}")
        self._set_placement(found)
        return found

    def set_strength(self, strength: float) -> None:
        self.strength = strength
        if self._placement is not None:
            self._placement.set_strength(strength)

    def set_head(self, path: str | None) -> None:
        if path != self.head_path:
            self.head_path, self._placement = path, None

    def _set_placement(self, placement: Placement) -> None:
        before, kept = self.site_memory, {}
        for site in placement.sites:
            key = (site.kind, site.part.module)
            if key in before:
                site.memory = before[key]
            else:
                site.setup()
            kept[key] = site.memory
        self.site_memory = kept
        placement.set_strength(self.strength)
        self.remove_bypass_hooks()
        for module in modules_to_hook(placement):
            self._bypass_handles.append(module.register_forward_pre_hook(self._bypass_hook))
        self.first_passes = FirstPassChecks(placement)
        self.own_rates = OwnRates(placement)
        self.references = ReferenceCalls(placement.view, self.is_copy_of_learner)
        self._placement = placement

    def patch(self, step: Pass, *, updates_statistics: bool, forced: bool = False) -> Patch:
        """Build the patch for one pass, at the current progress."""
        placement, progress = self.placement(), self.progress
        is_searched = self.first_passes.has_searched(step.noisy and not step.shares_backbone)
        if placement.is_scheduled and is_recorded():
            self.require_recordable()
            progress = cast(float, self._progress_tensor)
        patch = placement.patch(
            step,
            progress,
            updates_statistics=updates_statistics,
            forced=forced,
            is_searched=is_searched,
        )
        self.own_rates.watch(patch, progress)
        return patch

    def set_progress(self, progress: float) -> None:
        if progress != self.progress and self._progress_tensor is not None:
            self._progress_tensor.fill_(progress)
        self.progress = progress

    @property
    def has_stepped(self) -> bool:
        return self._placement is not None and self.first_passes.has_stepped

    def require_recordable(self) -> None:
        """Refuse to record a step before an eager one has made its checks."""
        # An older compiler may call the forward of a module's class, and lose a patch silently.
        if torch.compiler.is_dynamo_compiling() and not COMPILES_PATCHES:
            refuse_recording("That needs torch 2.14 or later. Upgrade, or leave fullgraph out.")
        if not self.has_stepped:
            refuse_recording(_NEEDS_EAGER_STEP)

    @fixed_when_compiled
    def expect_progress(self) -> None:
        """A compiled function cannot count its steps, so this is asked as it is compiled."""
        # The last placement will do. A new one cannot be built while the compiler waits.
        if self.model.training and self._placement is not None:
            self.loop_checks.expect_progress(self._placement)

    def _put_progress_on_device(self) -> None:
        """A recorded step reads it there."""
        placement, known = self.placement(), self._progress_tensor
        first = placement.view.first_parameter
        device = torch.device("cpu") if first is None else first.device
        if known is None or known.device != device:
            with torch.inference_mode(False):
                self._progress_tensor = torch.tensor(
                    self.progress, dtype=torch.float32, device=device
                )

    @inlined_or_eager
    def after_step(self) -> None:
        """The checks that count steps, which a graph could not."""
        if is_recorded() or self._placement is None:
            return
        self.first_passes.has_stepped = True
        if self._placement.is_scheduled:
            self._put_progress_on_device()
        if torch.is_grad_enabled():
            self.loop_checks.count_step(self._placement, self.progress)
        if self.metrics:
            self.objective.review_step(self.metrics, self.memory)

    def remove_bypass_hooks(self) -> None:
        while self._bypass_handles:
            self._bypass_handles.pop().remove()

    def has_saved_memory(self) -> bool:
        """Whether a method keeps state that belongs in a checkpoint."""
        memories = [self.memory, *self.site_memory.values()]
        return any(not key.startswith("_") for memory in memories for key in memory)
