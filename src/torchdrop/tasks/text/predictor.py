"""Runs a saved text model over new texts."""

from __future__ import annotations

from typing import Any

from transformers import AutoModelForSequenceClassification

from torchdrop.tasks.common.labelled.heads import Head
from torchdrop.tasks.common.labelled.model import LabelledPredictor
from torchdrop.tasks.common.tokenization import load_tokenizer
from torchdrop.tasks.predictor import Inputs
from torchdrop.tasks.text.batches import pad, tokenize


class TextPredictor(LabelledPredictor):
    def __init__(self, folder: str, head: type[Head], trust: bool) -> None:
        super().__init__(folder, AutoModelForSequenceClassification, head, trust)
        self.tokenizer = load_tokenizer(folder, trust)
        self.apart = getattr(self.model.config, "pairs_apart", False)
        self.prefix = getattr(self.model.config, "text_prefix", "")

    def collate(self, inputs: Inputs) -> Any:
        columns, _ = tokenize(self.tokenizer, inputs, self.apart, self.prefix)
        return pad(self.tokenizer, columns, self.apart)
