"""Runs a saved text model over new texts."""

from __future__ import annotations

from typing import Any

from transformers import AutoModelForSequenceClassification

from torchdrop.tasks.common.labelled.heads import Head
from torchdrop.tasks.common.labelled.model import LabelledPredictor
from torchdrop.tasks.common.tokenization import TokenCounts, load_tokenizer
from torchdrop.tasks.predictor import Inputs
from torchdrop.tasks.text.batches import TextBatches, adapt_tokenizer


class TextPredictor(LabelledPredictor):
    def __init__(self, folder: str, head: type[Head], trust: bool) -> None:
        super().__init__(folder, AutoModelForSequenceClassification, head, trust)
        tokenizer, config = load_tokenizer(folder, trust), self.model.config
        adapt_tokenizer(tokenizer, self.model)
        joined = getattr(config, "read_as", None) == "document"
        self._batches, self._counts = TextBatches(tokenizer, config, joined), TokenCounts(tokenizer)

    def collate(self, inputs: Inputs) -> Any:
        rows = self._batches.encode(inputs, self._counts)
        return self._batches.collate([rows[i] for i in range(len(rows))])

    def notes(self) -> list[str]:
        return self._counts.notes()
