"""The bases of the text and image models, and of their predictors."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import torchdrop as td
from torchdrop.data.examples import Examples
from torchdrop.settings import TrainingSettings
from torchdrop.tasks.common.labelled.heads import Head
from torchdrop.tasks.model import EncodedSplit, LossFn, Outputs, TaskModel
from torchdrop.tasks.predictor import Inputs, Predictor, RowPrediction


class LabelledModel(TaskModel):
    """A model that gives one set of logits for each row. Its ``head`` says what they mean."""

    def __init__(self, model: Any, processor: Any, head: Head, settings: TrainingSettings) -> None:
        self.model, self.processor, self.head = model, processor, head
        self._balanced = settings.class_weight is not None
        head.initialise(model)

    def loss_fn(self, train: Examples, balanced: bool, smoothing: float) -> LossFn | None:
        return self.head.loss_fn(train.targets, balanced, smoothing)

    def answers(self, prediction: Any, split: EncodedSplit) -> dict[str, Any]:
        return self.head.scored(*prediction)

    def set_threshold(self, threshold: float) -> None:
        self.head.threshold = threshold

    def lines(self, outputs: Outputs) -> list[Any]:
        if self.head.kind == "regression":
            return list(self.head.answers(*outputs)[0][:, None, None])
        return super().lines(outputs)

    def probe_labels(self, train: Examples) -> tuple[Tensor, Tensor | None]:
        weights = self.head.balancing_weights(train.targets) if self._balanced else None
        return torch.tensor(self.head.encode(train.targets)), weights

    def encode_unlabelled(
        self,
        inputs: Sequence[tuple[Any, ...]],
        path: Path,
        notes: list[str],
        numbers: Sequence[int] | None = None,
    ) -> EncodedSplit:
        if self.head.kind != "classification":
            return super().encode_unlabelled(inputs, path, notes, numbers)
        numbers = numbers or range(1, len(inputs) + 1)
        return self.encode(Examples(path, list(inputs), [None] * len(inputs), list(numbers)), notes)

    def result_fields(self, answers: dict[str, Any]) -> dict[str, Any]:
        return {"per_class": self.head.per_class(answers["predicted"], answers["truth"])}

    def save(self, folder: Path) -> None:
        self.head.finish(self.model)
        super().save(folder)


class LabelledPredictor(Predictor):
    """Predicts one label for each row. A subclass makes the batches."""

    auto_class: Any

    def __init__(
        self, folder: str, head: type[Head], settings: Mapping[str, Any], trust: bool
    ) -> None:
        super().__init__(folder, self.auto_class, trust)
        self.head = head.for_saved(self.model.config)
        self.head.threshold = settings.get("label_threshold", self.head.threshold)

    @abstractmethod
    def collate(self, inputs: Inputs) -> Any:
        """Return the model's keyword arguments for these rows."""

    @torch.no_grad()
    def predict(self, inputs: Inputs, samples: int | None) -> list[RowPrediction]:
        batch = {name: value.to(self.model.device) for name, value in self.collate(inputs).items()}
        logits, vectors = self.run(batch)
        if vectors is not None and vectors.ndim == 3 and "attention_mask" in batch:
            mask = batch["attention_mask"].cpu()[..., None]  # a decoder's head sees every token
            vectors = (vectors * mask).sum(1) / mask.sum(1)
        chances = self.head.probabilities(logits)
        found = [
            self.head.predict(row)._replace(
                logits=row.numpy(),
                probabilities=None if chances is None else chances[i].numpy(),
                vector=None if vectors is None else vectors[i].flatten().numpy(),
            )
            for i, row in enumerate(logits)
        ]
        if samples is None:
            return found
        sampled = td.mc_predict(self.model, batch, samples, kind=self.head.kind)
        spread = self.head.uncertainty(sampled).tolist()
        return [p._replace(uncertainty=u) for p, u in zip(found, spread, strict=True)]

    def answers(self, found: Sequence[RowPrediction], targets: Sequence[Any]) -> dict[str, Any]:
        return self.head.scored(*self.outputs(found, targets))

    def outputs(self, found: Sequence[RowPrediction], targets: Sequence[Any]) -> tuple[Any, Any]:
        return np.stack([row.logits for row in found]), np.array(self.head.encode(targets))
