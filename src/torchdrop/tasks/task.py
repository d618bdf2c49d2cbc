"""What a run needs from a task. Text and images each fill it in."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers.trainer_utils import EvalPrediction, PredictionOutput

from torchdrop.data.examples import Examples
from torchdrop.tasks.pretrained import quietly
from torchdrop.tasks.targets import Targets


@dataclass(frozen=True)
class Recipe:
    """Training settings that suit a model, for those that the user leaves out."""

    lr: float
    epochs: int
    batch_size: int
    weight_decay: float


@dataclass(frozen=True)
class Encoded:
    """A split as the Trainer reads it. ``lengths`` is None where all rows cost the same."""

    rows: Any
    lengths: list[int] | None = None


class Task(ABC):
    model: Any
    processor: Any
    targets: Targets
    recipe: Recipe
    max_length: int | None = None

    @abstractmethod
    def encode(self, split: Examples, notes: list[str]) -> Encoded:
        """Do once whatever need not be done in every epoch."""

    @abstractmethod
    def collate(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        """Return the model's keyword arguments, ``labels`` among them."""

    def score(self, prediction: EvalPrediction | PredictionOutput) -> dict[str, float | None]:
        return self.targets.score(prediction.predictions, prediction.label_ids)

    def save(self, folder: Path) -> None:
        """Write a plain Hugging Face folder. Call it once, when training and scoring are over."""
        self.targets.finish(self.model)
        with quietly():
            self.model.save_pretrained(folder)
            self.processor.save_pretrained(folder)
