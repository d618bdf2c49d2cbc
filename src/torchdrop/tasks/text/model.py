"""Loads a text classifier, and makes its batches."""

from __future__ import annotations

from typing import Any

import torch
from datasets import Dataset, concatenate_datasets
from transformers import (
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    AutoModelForSequenceClassification,
)

from torchdrop.data.examples import Examples
from torchdrop.settings import Settings
from torchdrop.tasks.defaults import TrainingDefaults
from torchdrop.tasks.labelled.heads import Head
from torchdrop.tasks.labelled.model import LabelledModel
from torchdrop.tasks.model import EncodedSplit
from torchdrop.tasks.pretrained import load_classifier
from torchdrop.tasks.tokenization import CHUNK, choose_max_length, load_tokenizer

_MANY_CLASSES = 20


class TextModel(LabelledModel):
    def __init__(self, settings: Settings, head: Head, pairs: bool) -> None:
        name, trust = settings.model, settings.trust_remote_code
        model = load_classifier(
            name,
            AutoModelForSequenceClassification,
            MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
            "text",
            head.config(),
            trust,
        )
        super().__init__(model, load_tokenizer(name, trust), head)
        config = model.config.get_text_config()
        config.pad_token_id = self.processor.pad_token_id
        self.max_length = choose_max_length(name, model, self.processor, settings.max_length, pairs)
        width = getattr(config, "hidden_size", 768)
        lr = 1e-4 if width <= 512 else 3e-5 if width <= 768 else 1e-5
        # A new head takes longer to tell many classes apart.
        lr, epochs = (2 * lr, 5) if self.model.config.num_labels > _MANY_CLASSES else (lr, 3)
        self.defaults = TrainingDefaults(lr=lr, epochs=epochs, batch_size=32, weight_decay=0.01)

    def resolved_settings(self) -> dict[str, Any]:
        return {"max_length": self.max_length}

    def encode(self, split: Examples, notes: list[str]) -> EncodedSplit:
        labels = self.head.encode(split.targets)
        lengths: list[int] = []
        parts, cut = [], 0
        for start in range(0, len(split), CHUNK):
            columns = map(list, zip(*split.inputs[start : start + CHUNK], strict=True))
            tokens = self.processor(*columns, truncation=True)
            lengths += map(len, tokens["input_ids"])
            cut += sum(bool(encoding.overflowing) for encoding in tokens.encodings or ())
            parts.append(Dataset.from_dict({**tokens, "labels": labels[start : start + CHUNK]}))
        if cut:
            notes.append(f"{split.path}: cut {cut:,} text(s) to {self.max_length} tokens.")
        return EncodedSplit(concatenate_datasets(parts), lengths)

    def collate(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        return {name: torch.tensor(values) for name, values in self.processor.pad(rows).items()}
