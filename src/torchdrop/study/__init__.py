"""Runs and comparisons. ``compare`` is the one public name here."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torchdrop.study.comparison.own_code import compare

__all__ = ["compare"]


def __getattr__(name: str) -> Any:
    if name != "compare":
        raise AttributeError(f"module 'torchdrop.study' has no attribute {name!r}")
    from torchdrop.study.comparison.own_code import compare  # SciPy would slow `--help` down

    return compare
