"""Tells a call that computes a reference, as DPO's, from a call that trains."""

from __future__ import annotations

import sys
import traceback
from typing import Any

import torch

from torchdrop.engine.anatomy.view import ModelView
from torchdrop.engine.checks.bypass import is_learning


def _is_called_by_trl() -> bool:
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_globals.get("__name__", "").startswith("trl.") for frame, _ in frames)


class ReferenceCalls:
    """Knows the calls in training mode that a loss is measured against, and that must be dense."""

    def __init__(self, view: ModelView, is_copy_of_learner: bool) -> None:
        self._model, self._is_copy = view.root.module, is_copy_of_learner
        modules = (part.module for part in view.parts.values())
        # peft's layers have this property. Its whole models have a method of the same name.
        layers = (m for m in modules if isinstance(getattr(m, "disable_adapters", None), bool))
        self._adapter: Any = next(layers, None)
        self._trained: set[tuple[str, ...]] = set()

    def is_reference(self) -> bool:
        """Whether the call that is starting is one. Ask at each call in training mode."""
        active = () if self._adapter is None else tuple(self._adapter.active_adapters)
        if is_learning(self._model):
            self._trained.add(active)
            return False
        if self._adapter is not None and self._adapter.disable_adapters:
            return True
        if self._trained and active not in self._trained:
            return True
        if self._is_copy and {p.requires_grad for p in self._model.parameters()} == {False}:
            return True
        return not torch.is_grad_enabled() and _is_called_by_trl()
