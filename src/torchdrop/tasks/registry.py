"""The tasks that torchdrop can train. This module imports neither torch nor transformers."""

from __future__ import annotations


def names() -> tuple[str, ...]:
    """Return the values that ``--task`` takes."""
    return ("classification", "multilabel", "regression", "translation")
