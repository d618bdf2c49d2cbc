"""What a run needs from a task. Text, images and translation each fill it in."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from torchdrop.data.examples import Examples
from torchdrop.tasks.pretrained import quietly
from torchdrop.tasks.targets import Targets

LossFn = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Options:
    """The settings that only a task reads. None leaves the choice to it."""

    prefix: str | None = None
    beams: int | None = None
    vocab_size: int | None = None
    bleu_tokenize: str | None = None
    augment: tuple[str, ...] = ()
    image_size: int | None = None
    trust_remote_code: bool = False


@dataclass(frozen=True)
class Recipe:
    """Training settings that suit a model, for those that the user leaves out."""

    lr: float
    epochs: int
    batch_size: int
    weight_decay: float
    batch_tokens: int | None = None
    optimizer: str = "adamw"
    beta2: float = 0.999
    schedule: str = "linear"
    warmup: float = 0.1
    label_smoothing: float = 0.0
    augment: tuple[str, ...] = ()


@dataclass(frozen=True)
class Encoded:
    """A split as the Trainer reads it. ``lengths`` is None where all rows cost the same."""

    rows: Any
    lengths: list[int] | None = None
    ties: list[int] | None = None
    """Orders the rows of one length, so that both sides of a translation need little padding."""
    references: list[str] = field(default_factory=list)


class Task(ABC):
    model: Any
    processor: Any
    recipe: Recipe
    max_length: int | None = None
    generates = False
    """Whether it is scored on what ``generate`` writes, and not on its logits."""
    augments = False
    """Whether ``collate`` wants a ``seed`` in each training row."""

    @abstractmethod
    def encode(self, split: Examples, notes: list[str]) -> Encoded:
        """Do once whatever need not be done in every epoch."""

    @abstractmethod
    def collate(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        """Return the model's keyword arguments, ``labels`` among them."""

    @abstractmethod
    def loss_fn(self, train: Examples, balanced: bool, smoothing: float) -> LossFn | None:
        """The loss to regularise, or None for the model's own."""

    @abstractmethod
    def score(self, prediction: Any, split: Encoded) -> dict[str, float | None]:
        """The metrics of the Trainer's ``predictions`` and ``label_ids`` for a split."""

    @abstractmethod
    def answers(self, prediction: Any, split: Encoded) -> dict[str, Any]:
        """Arrays with a line for each row, from which ``score_answers`` gets any of the metrics."""

    @abstractmethod
    def details(self, prediction: Any) -> dict[str, Any]:
        """Fields of ``result.json`` that go with the eval metrics."""

    def generate(self, batch: dict[str, Tensor], final: bool) -> Tensor:
        raise TypeError(f"{type(self).__name__} writes no text.")

    def chosen(self) -> dict[str, Any]:
        """The options that this task settled, by their names."""
        return {}

    def save(self, folder: Path) -> None:
        """Write a plain Hugging Face folder. Call it once, when training and scoring are over."""
        with quietly():
            self.model.save_pretrained(folder)
            self.processor.save_pretrained(folder)


class HeadTask(Task):
    """A task with one answer for each row."""

    targets: Targets

    def loss_fn(self, train: Examples, balanced: bool, smoothing: float) -> LossFn | None:
        return self.targets.loss_fn(train.targets, balanced, smoothing)

    def score(self, prediction: Any, split: Encoded) -> dict[str, float | None]:
        return self.targets.score(prediction.predictions, prediction.label_ids)

    def answers(self, prediction: Any, split: Encoded) -> dict[str, Any]:
        predicted, truth = self.targets.answers(prediction.predictions, prediction.label_ids)
        return {"predicted": predicted, "truth": truth}

    def details(self, prediction: Any) -> dict[str, Any]:
        return {"per_class": self.targets.per_class(prediction.predictions, prediction.label_ids)}

    def save(self, folder: Path) -> None:
        self.targets.finish(self.model)
        super().save(folder)
