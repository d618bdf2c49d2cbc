"""Finds the functional dropouts that a real pass calls, and that the bytecode did not show.

An alias, a closure, a static method or a helper in another file can each hide one.
"""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from torchdrop.engine.patching.intercept import DROPOUTS, ELEMENTWISE_DROPOUTS, Interception
from torchdrop.engine.patching.patch import Patch
from torchdrop.engine.placement import Placement
from torchdrop.engine.torch_internals import (
    DropoutModule,
    running_module,
    uncompiled,
    uncompiled_frame,
)
from torchdrop.errors import TorchdropError, warn


class HiddenDropoutFinder(TorchFunctionMode):
    """Sees every torch call of one pass. What it finds is under control from that same call on.

    Attributes:
        found: Whether it found any.
        must_repeat: Whether it came too late for this pass, which must then run again.
    """

    def __init__(self, placement: Placement, patch: Patch, progress: float) -> None:
        super().__init__()
        self._placement, self._patch, self._progress = placement, patch, progress
        self._parts = {part.module: part for part in placement.view.parts.values()}
        self.found = self.must_repeat = False
        patch.own_dropout.observer = self._interception_for

    @uncompiled_frame  # compiled, it would answer one tensor attribute with the graph of another
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_compiling() and func in DROPOUTS and not self._patch.is_suspended:
            interception = self._interception_for(func, args, kwargs)
            if interception is not None:
                return interception.call_dropout(func, args, kwargs)
        return func(*args, **kwargs)

    @uncompiled
    def _interception_for(self, func: Any, args: Any, kwargs: Any) -> Interception | None:
        """The interception that should run this dropout, if it was a hidden one."""
        module, functions = running_module(sys._getframe())
        if module is None or module not in self._parts or isinstance(module, DropoutModule):
            return None
        part, own = self._parts[module], self._placement.view.own_noise
        p = args[1] if len(args) > 1 else kwargs.get("p", 0.5)
        # Backward would run this function again, outside the method that is intercepted.
        inside = functions[: functions.index("checkpoint")] if "checkpoint" in functions else []
        own_frames = [name for name in inside if name not in ("forward", "apply")]
        if part.is_own_code and p and inside and not any(_is_method(module, n) for n in own_frames):
            raise TorchdropError(
                f"{part.class_name} passes checkpoint a function that calls dropout, which "
                "backward would repeat with other masks. Make that function a method of "
                f"{part.class_name}, or make the dropout an nn.Dropout."
            )
        if module not in own.observed_methods:
            # A rate that comes from one of the module's attributes is under control already.
            nearby = [rate for rate in own.rates if part in (rate.part, rate.part.parent)]
            settable = [rate.meaning.stored(rate.value, -1) for rate in nearby]
            if not p or p in settable or part in own.functional or part in own.dropouts:
                return None
            # A checkpoint holds the function as it was. A step can run again, but a call cannot.
            in_checkpoint = "checkpoint" in functions
            if in_checkpoint and self._patch.is_forced and torch.is_grad_enabled():
                warn(
                    f"The dropout inside the checkpoint of {part.path or 'the model'!r} keeps "
                    "its own rate here. Make it an nn.Dropout."
                )
                return None
            methods = tuple(name for name in functions if _is_method(module, name))
            elementwise = func in ELEMENTWISE_DROPOUTS
            self._placement.add_observed_dropout(
                part, methods, elementwise, self._patch, self._progress
            )
            self.found = True
            self.must_repeat |= in_checkpoint
            # Its module was not yet held in training mode when it read its own flag.
            self._patch.interceptions[module].ignores_mode = self._patch.is_forced
        return self._patch.interceptions[module]


def _is_method(module: torch.nn.Module, name: str) -> bool:
    return not name.startswith("__") and callable(getattr(type(module), name, None))
