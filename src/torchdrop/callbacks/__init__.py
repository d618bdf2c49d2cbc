"""Callbacks that advance schedules, log the handle's metrics and save its state."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torchdrop.callbacks.lightning import LightningCallback as LightningCallback
    from torchdrop.callbacks.trainer import TrainerCallback as TrainerCallback

# Loaded on first use, since each imports its framework.
_HOMES = {"TrainerCallback": "trainer", "LightningCallback": "lightning"}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'torchdrop.callbacks' has no attribute {name!r}")
    return getattr(import_module(f"torchdrop.callbacks.{_HOMES[name]}"), name)
