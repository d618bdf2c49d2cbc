"""A model's answers beside the true ones, in the user's own terms, for the analysis of mistakes."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from torchdrop.data.examples import Examples
from torchdrop.data.images import Stored


@dataclass(frozen=True)
class RowOutcome:
    """One thing that a model said of a row, or should have said.

    A row with one label has one outcome. A row with several labels or entities has one for each
    that is true or predicted. The outcome is right where ``truth`` equals ``predicted``.
    """

    row: int
    """The row's number in the user's file."""
    input: str
    """What was labelled, as text: the row's input, or an entity in its context."""
    truth: str | float | None
    """None where the model found something that is not there."""
    predicted: str | float | None
    """None where the model missed something."""
    confidence: float | None = None
    """The probability that the model gave to its own answer, if it gives one."""
    error: float | None = None
    """How far off the answer is, for answers that are not simply right or wrong."""


def input_text(examples: Examples, position: int) -> str:
    """Return one row's input as text. An image is named by its file."""
    cells = examples.inputs[position]
    if isinstance(image := cells[0], Path):
        return f"{image.parent.name}/{image.name}"
    return "(an image)" if isinstance(cells[0], Stored) else " | ".join(cells)
