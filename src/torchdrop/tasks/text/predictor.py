"""Runs a saved text model over new texts."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from transformers import AutoModelForSequenceClassification

from torchdrop.tasks.common.labelled.heads import Head
from torchdrop.tasks.common.labelled.model import LabelledPredictor
from torchdrop.tasks.common.tokenization import TokenCounts, load_tokenizer
from torchdrop.tasks.predictor import Inputs
from torchdrop.tasks.text.batches import TextBatches, adapt_tokenizer
from torchdrop.tasks.text.pooled_classifier import PooledConfig


class TextPredictor(LabelledPredictor):
    counts: TokenCounts
    auto_class = AutoModelForSequenceClassification

    def __init__(
        self, folder: str, head: type[Head], settings: Mapping[str, Any], trust: bool
    ) -> None:
        super().__init__(folder, head, settings, trust)
        tokenizer, config = load_tokenizer(folder, trust), self.model.config
        adapt_tokenizer(tokenizer, self.model)
        self.batches = TextBatches(
            tokenizer, config, getattr(config, "read_as", None) == "document"
        )
        self.counts = TokenCounts(
            tokenizer, config.window if isinstance(config, PooledConfig) else None
        )

    def collate(self, inputs: Inputs) -> Any:
        rows = self.batches.encode(inputs, self.counts)
        return self.batches.collate([rows[i] for i in range(len(rows))])
