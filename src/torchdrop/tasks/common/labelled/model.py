"""The bases of the text and image models, and of their predictors."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import torchdrop as td
from torchdrop.data.examples import Examples
from torchdrop.settings import TrainingSettings
from torchdrop.tasks.common.labelled.heads import Head
from torchdrop.tasks.model import EncodedSplit, LossFn, TaskModel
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
        predicted, truth = self.head.answers(prediction.predictions, prediction.label_ids)
        answers = {"predicted": predicted, "truth": truth}
        if (confidence := self.head.confidence(prediction.predictions)) is not None:
            answers["confidence"] = confidence
        return answers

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

    def __init__(self, folder: str, auto_class: Any, head: type[Head], trust: bool) -> None:
        super().__init__(folder, auto_class, trust)
        self.head = head

    @abstractmethod
    def collate(self, inputs: Inputs) -> Any:
        """Return the model's keyword arguments for these rows."""

    @torch.no_grad()
    def predict(self, inputs: Inputs, samples: int | None) -> list[RowPrediction]:
        batch = {name: value.to(self.model.device) for name, value in self.collate(inputs).items()}
        names, logits = self.model.config.id2label, self.model(**batch).logits.float().cpu()
        found = [self.head.predict(row, names) for row in logits]
        if (chances := self.head.probabilities(logits)) is not None:
            classes = [names[i] for i in range(logits.shape[1])]
            named = (dict(zip(classes, row, strict=True)) for row in chances.tolist())
            found = [p._replace(probabilities=row) for p, row in zip(found, named, strict=True)]
        if samples is None:
            return found
        sampled = td.mc_predict(self.model, batch, samples, kind=self.head.kind)
        spread = self.head.uncertainty(sampled).tolist()
        return [p._replace(uncertainty=u) for p, u in zip(found, spread, strict=True)]
