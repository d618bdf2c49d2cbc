"""Studies of many runs. ``fit`` and ``compare`` are the public names here."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torchdrop.study.comparison.own_code import compare
    from torchdrop.study.fitting.api import fit

__all__ = ["compare", "fit"]
# Loaded on first use, since their imports would slow `--help` down.
_HOMES = {"compare": "comparison.own_code", "fit": "fitting.api"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'torchdrop.study' has no attribute {name!r}")
    return getattr(import_module(f"torchdrop.study.{_HOMES[name]}"), name)
