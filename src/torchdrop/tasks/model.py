"""A model as a task loads it for training, with what makes its batches and reads its outputs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from torchdrop.data.examples import Examples
from torchdrop.tasks.defaults import TrainingDefaults
from torchdrop.tasks.pretrained import quietly

LossFn = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class EncodedSplit:
    """A split as the Trainer reads it."""

    rows: Any
    lengths: list[int] | None = None
    """Each row's number of tokens, or None where all rows cost the same."""
    ties: list[int] | None = None
    """Orders the rows of one length, so that both sides of a translation need little padding."""
    references: list[str] = field(default_factory=list)
    """The texts that generated ones are scored against."""


class TaskModel(ABC):
    """A transformers model and its tokenizer or image processor, prepared for one corpus."""

    model: Any
    processor: Any
    defaults: TrainingDefaults
    generates = False
    """Whether it is scored on what ``generate`` writes, and not on its logits."""
    labels_tokens = False
    """Whether there is a label for each token, with -100 for those that do not count."""
    augments = False
    """Whether ``collate`` needs a ``seed`` in each training row."""

    @abstractmethod
    def encode(self, split: Examples, notes: list[str]) -> EncodedSplit:
        """Do the work that need not be repeated in every epoch, such as tokenising."""

    @abstractmethod
    def collate(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        """Return the model's keyword arguments for a batch, ``labels`` among them."""

    def loss_fn(self, train: Examples, balanced: bool, smoothing: float) -> LossFn | None:
        """Return the loss to regularise, or None for the model's own."""
        return None

    @abstractmethod
    def answers(self, prediction: Any, split: EncodedSplit) -> dict[str, Any]:
        """Return the arrays that the task's metrics read, each with one entry for each row.

        ``prediction`` holds the Trainer's ``predictions`` and ``label_ids`` for the split.
        """

    def result_fields(self, answers: dict[str, Any]) -> dict[str, Any]:
        """Return the task's own fields of ``result.json``, given the answers on eval."""
        return {}

    def generate(self, batch: dict[str, Tensor], final: bool) -> Tensor:
        """Write the output tokens. Evaluations before the ``final`` one may search less."""
        raise TypeError(f"{type(self).__name__} writes no text.")

    def resolved_settings(self) -> dict[str, Any]:
        """Return the values that it uses for the task's own fields of ``Settings``."""
        return {}

    def save(self, folder: Path) -> None:
        """Write a plain Hugging Face folder. Call it once, when training and scoring are over."""
        with quietly():
            self.model.save_pretrained(folder)
            self.processor.save_pretrained(folder)
