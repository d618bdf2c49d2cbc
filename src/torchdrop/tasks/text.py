"""Classification and regression of texts and of pairs of texts."""

from __future__ import annotations

from typing import Any

import torch
from datasets import Dataset, concatenate_datasets
from transformers import (
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

from torchdrop.data.examples import Examples
from torchdrop.errors import TorchdropError
from torchdrop.tasks.pretrained import load_classifier, loading
from torchdrop.tasks.scratch import is_scratch
from torchdrop.tasks.targets import Targets
from torchdrop.tasks.task import Encoded, Recipe, Task

_DEFAULT_MAX_LENGTH = 512
_MANY_CLASSES = 20
_CHUNK = 10_000


class TextTask(Task):
    def __init__(self, name: str, targets: Targets, max_length: int | None, pairs: bool) -> None:
        if is_scratch(name):
            raise TorchdropError(
                f"The data holds text, and {name} reads images. Choose a text model, "
                "such as sentence-transformers/all-MiniLM-L6-v2."
            )
        self.targets = targets
        self.model = load_classifier(
            name,
            AutoModelForSequenceClassification,
            MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
            "text",
            targets.config(),
        )
        self.processor = _load_tokenizer(name)
        config = self.model.config.get_text_config()
        config.pad_token_id = self.processor.pad_token_id
        self.max_length = self._choose_max_length(name, max_length, pairs)
        self.processor.model_max_length = self.max_length
        width = getattr(config, "hidden_size", 768)
        lr = 1e-4 if width <= 512 else 3e-5 if width <= 768 else 1e-5
        # A new head takes longer to tell many classes apart.
        lr, epochs = (2 * lr, 5) if self.model.config.num_labels > _MANY_CLASSES else (lr, 3)
        self.recipe = Recipe(lr=lr, epochs=epochs, batch_size=32, weight_decay=0.01)

    def _choose_max_length(self, name: str, wanted: int | None, pairs: bool) -> int:
        limit = _position_limit(self.model)
        if wanted is None:
            return min(self.processor.model_max_length, limit or 10**9, _DEFAULT_MAX_LENGTH)
        least = self.processor.num_special_tokens_to_add(pair=pairs) + 1 + pairs
        if wanted < least:
            raise TorchdropError(
                f"--max-length {wanted} leaves no room for text: use {least} or more."
            )
        if limit and wanted > limit:
            raise TorchdropError(
                f"--max-length is {wanted}, but {name} reads {limit} tokens at most."
            )
        return wanted

    def encode(self, split: Examples, notes: list[str]) -> Encoded:
        labels = self.targets.encode(split.targets)
        lengths: list[int] = []
        parts, cut = [], 0
        for start in range(0, len(split), _CHUNK):
            columns = map(list, zip(*split.inputs[start : start + _CHUNK], strict=True))
            tokens = self.processor(*columns, truncation=True)
            lengths += map(len, tokens["input_ids"])
            cut += sum(bool(encoding.overflowing) for encoding in tokens.encodings or ())
            parts.append(Dataset.from_dict({**tokens, "labels": labels[start : start + _CHUNK]}))
        if cut:
            notes.append(f"{split.path}: cut {cut:,} text(s) to {self.max_length} tokens.")
        return Encoded(concatenate_datasets(parts), lengths)

    def collate(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        return {name: torch.tensor(values) for name, values in self.processor.pad(rows).items()}


def _load_tokenizer(name: str) -> Any:
    with loading(name):
        tokenizer: Any = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    # Without its files, a tokenizer still loads, and turns every word into the unknown token.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise TorchdropError(
            f"The model {name!r} has no tokenizer files. Save its tokenizer there."
        )
    if tokenizer.pad_token is None:
        if tokenizer.eos_token is None:
            raise TorchdropError(f"The tokenizer of {name!r} has no token to pad with.")
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def _position_limit(model: Any) -> int | None:
    for path, module in model.named_modules():
        # RoBERTa counts positions from just after its padding index.
        if path.endswith("position_embeddings") and getattr(module, "padding_idx", None):
            return int(module.weight.shape[0] - module.padding_idx - 1)
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return limit if limit and limit > 0 else None
