"""Loads a text classifier, and makes its batches."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

import torch
from datasets import Dataset, concatenate_datasets
from torch import Tensor
from transformers import (
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    AutoModelForSequenceClassification,
)

from torchdrop.data.examples import Examples
from torchdrop.settings import TrainingSettings
from torchdrop.tasks.common.defaults import TrainingDefaults, probe_defaults
from torchdrop.tasks.common.labelled.heads import Head
from torchdrop.tasks.common.labelled.model import LabelledModel
from torchdrop.tasks.common.loading import load_classifier, load_config
from torchdrop.tasks.common.tokenization import (
    CHUNK,
    choose_max_length,
    load_tokenizer,
    unknown_note,
)
from torchdrop.tasks.model import EncodedSplit
from torchdrop.tasks.text.batches import pad, tokenize
from torchdrop.tasks.text.pooled_classifier import PooledConfig
from torchdrop.tasks.text.pooling import load_pooled, pooling_problem

_MANY_CLASSES = 20
# A probe is sure of the rows that it was fitted on, which would leave fine-tuning no gradient.
_PROBE_TEMPERATURE = 3.5
_USAGE = '''\
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

folder = {folder!r}
tokenizer = AutoTokenizer.from_pretrained(folder{trust})
model = AutoModelForSequenceClassification.from_pretrained(folder{trust})


@torch.no_grad()
def predict(inputs):
    """Take a list of {inputs}."""
{prefix}    batch = tokenizer({texts}, truncation=True, padding=True, return_tensors="pt")
    logits = model({arguments}).logits
    {answer}
'''
_PAIRS_APART = {
    "texts": "[text for pair in inputs for text in pair]",
    "arguments": "batch.input_ids.unflatten(0, (-1, 2)), "
    "batch.attention_mask.unflatten(0, (-1, 2))",
}


class TextModel(LabelledModel):
    def __init__(self, settings: TrainingSettings, head: Head, pairs: bool) -> None:
        name, trust = settings.model, settings.trust_remote_code
        config = load_config(name, trust)
        self._problem, self.pairs = pooling_problem(name, config), pairs
        supported = MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
        probed = settings.head == "probe" and not self._problem and type(config) in supported
        if probed:
            model = load_pooled(name, config, head.config(), pairs, trust)
            model.get_input_embeddings().requires_grad_(False)
        else:
            entries = head.config()
            if isinstance(config, PooledConfig):
                entries["pairs_apart"] = pairs and config.embeds_sentences
            auto_class = AutoModelForSequenceClassification
            model = load_classifier(name, auto_class, supported, "text", entries, trust)
        super().__init__(model, load_tokenizer(name, trust), head, settings)
        self.apart = getattr(model.config, "pairs_apart", False)
        saved = getattr(config, "text_prefix", "")
        self.prefix = model.config.text_prefix = (
            saved if settings.prefix is None else settings.prefix
        )
        config = model.config.get_text_config()
        config.pad_token_id = self.processor.pad_token_id
        self.max_length = choose_max_length(name, model, self.processor, settings.max_length, pairs)
        width = getattr(config, "hidden_size", 768)
        lr = 1e-4 if width <= 512 else 3e-5 if width <= 768 else 1e-5
        # A new head takes longer to tell many classes apart.
        lr, epochs = (2 * lr, 5) if self.model.config.num_labels > _MANY_CLASSES else (lr, 3)
        self.defaults = TrainingDefaults(lr=lr, epochs=epochs, batch_size=32, weight_decay=0.01)
        if probed:
            softer = _PROBE_TEMPERATURE if head.kind == "classification" else 1.0
            self.defaults = replace(
                probe_defaults(width, getattr(config, "num_hidden_layers", 0)),
                probe_temperature=softer,
            )

    def resolved_settings(self) -> dict[str, Any]:
        return {"max_length": self.max_length} | ({"prefix": self.prefix} if self.prefix else {})

    def encode(self, split: Examples, notes: list[str]) -> EncodedSplit:
        labels = self.head.encode(split.targets)
        lengths: list[int] = []
        parts, cut, unknown, total = [], 0, 0, 0
        unknown_id = self.processor.unk_token_id
        for start in range(0, len(split), CHUNK):
            inputs = split.inputs[start : start + CHUNK]
            columns, overflows = tokenize(self.processor, inputs, self.apart, self.prefix)
            for row in columns["input_ids"]:
                texts = row if self.apart else [row]
                lengths.append(len(texts) * max(map(len, texts)))
                unknown += sum(ids.count(unknown_id) for ids in texts)
                total += sum(map(len, texts))
            cut += overflows
            parts.append(Dataset.from_dict({**columns, "labels": labels[start : start + CHUNK]}))
        if cut:
            notes.append(f"{split.path}: cut {cut:,} text(s) to {self.max_length} tokens.")
        if note := unknown_note(self.processor, unknown, total):
            notes.append(f"{split.path}: {note}")
        return EncodedSplit(concatenate_datasets(parts), lengths)

    def collate(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        columns = {name: [row[name] for row in rows] for name in rows[0]}
        labels = torch.tensor(columns.pop("labels"))
        return {**pad(self.processor, columns, self.apart), "labels": labels}

    def probe_problem(self) -> str | None:
        return self._problem

    def embed(self, rows: list[dict[str, Any]]) -> Tensor:
        return self.model.embed(**self.model_inputs(rows))[:, None]

    def centre_features(self, centre: Tensor) -> None:
        self.model.centre.copy_(centre)

    def head_inputs(self, features: Tensor) -> Tensor:
        return self.model.features(features)

    def class_names(self, train: Examples) -> Examples | None:
        names = list(self.model.config.id2label.values())
        texts = [(re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", " ", name).strip(),) for name in names]
        has_words = all(any(map(str.isalpha, text)) for (text,) in texts)
        if self.pairs or self.head.kind == "regression" or not has_words:
            return None
        targets = names if self.head.kind == "classification" else [[name] for name in names]
        return Examples(train.path, texts, targets, [0] * len(names))

    def usage(self, folder: str) -> str:
        row = (
            f"[{self.prefix!r} + text for text in row]" if self.pairs else f"{self.prefix!r} + row"
        )
        return _USAGE.format(
            prefix=f"    inputs = [{row} for row in inputs]\n" if self.prefix else "",
            folder=folder,
            trust=self.trust_argument(),
            inputs="pairs of texts" if self.pairs else "texts",
            answer=self.head.answer_code,
            **(_PAIRS_APART if self.apart else {"texts": "inputs", "arguments": "**batch"}),
        )
