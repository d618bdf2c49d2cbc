"""Loads a text classifier, and decides how it reads a row."""

from __future__ import annotations

import copy
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import (
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    AutoModelForSequenceClassification,
)

from torchdrop.data.examples import Examples
from torchdrop.errors import TorchdropError
from torchdrop.settings import ReadAs, TrainingSettings
from torchdrop.tasks.common.defaults import TrainingDefaults, probe_defaults
from torchdrop.tasks.common.labelled.heads import Head
from torchdrop.tasks.common.labelled.model import LabelledModel
from torchdrop.tasks.common.loading import load_classifier, load_config
from torchdrop.tasks.common.tokenization import (
    CHUNK,
    TokenCounts,
    choose_max_length,
    load_tokenizer,
)
from torchdrop.tasks.model import EncodedSplit
from torchdrop.tasks.text.batches import (
    ShortenedRows,
    TextBatches,
    adapt_tokenizer,
    prompt_length,
    window_ends,
)
from torchdrop.tasks.text.pooled_classifier import PooledConfig
from torchdrop.tasks.text.pooling import is_t5_encoder, load_pooled, pooling_problem, with_new_head
from torchdrop.tasks.text.sentence_encoder import Checkpoint, SentenceSteps
from torchdrop.tasks.text.usage import usage

_MANY_CLASSES = 20
# A probe is sure of the rows that it was fitted on, which would leave fine-tuning no gradient.
_PROBE_TEMPERATURE = 3.5
LONGEST_TEXT = 32_768
"""The most tokens that are read of one text, in windows."""
_MOST_TRAINED_TOKENS = 4096
"""Of a text, and of a batch of long texts. Training must keep the activations of all at once."""


class TextModel(LabelledModel):
    """A model for rows of ``columns`` texts."""

    def __init__(self, settings: TrainingSettings, head: Head, columns: int) -> None:
        trust, supported = settings.trust_remote_code, MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
        checkpoint = Checkpoint(settings.model, trust)
        name, steps, entries = checkpoint.transformer, SentenceSteps(), head.config()
        config = load_config(name, trust)
        self._problem, self._columns = pooling_problem(checkpoint, config), columns
        saved_reading: ReadAs = getattr(config, "read_as", None) or "pair"
        self._reading = settings.read_as or (saved_reading if columns == 2 else "document")
        probed = settings.head == "probe" and not self._problem and type(config) in supported
        pooled = probed or is_t5_encoder(checkpoint, config)
        if pooled or isinstance(config, PooledConfig):
            steps = checkpoint.steps(only_pooling=settings.features == "pooled")
            is_embedder = getattr(config, "embeds_sentences", checkpoint.embeds_sentences)
            entries["pairs_apart"] = is_embedder and self._reading == "pair"
        if pooled:
            model = load_pooled(name, config, steps, trust, **entries)
        else:
            auto_class = AutoModelForSequenceClassification
            model = load_classifier(name, auto_class, supported, "text", entries, trust)
        super().__init__(model, load_tokenizer(name, trust), head, settings)
        self._prepare_tokenizer(settings, steps, config)
        self._given_long_texts = settings.long_texts
        self._long_texts = settings.long_texts or ("cut" if settings.max_length else "windows")
        self._prepare_windows()
        if settings.long_texts == "windows" and not self._window:
            raise TorchdropError(
                "--long-texts windows needs --head probe, and no --read-as cross-encoder. Add the "
                "one, or leave the other out."
            )
        if probed:
            model.get_input_embeddings().requires_grad_(False)
        if probed and columns == 2 and settings.read_as is None:
            self.readings = tuple(dict.fromkeys((self._reading, "pair", "document")))
        self.defaults = _defaults(model.config, head, probed)

    def _prepare_tokenizer(
        self, settings: TrainingSettings, steps: SentenceSteps, saved: Any
    ) -> None:
        """Apply the user's settings, or else the checkpoint's, and store them for saving."""
        config, tokenizer = self.model.config, self.processor
        adapt_tokenizer(tokenizer, self.model)
        config.get_text_config().pad_token_id = tokenizer.pad_token_id
        own_prefix = steps.config.get("text_prefix", getattr(saved, "text_prefix", ""))
        config.text_prefix = own_prefix if settings.prefix is None else settings.prefix
        if not getattr(config, "include_prompt", True):
            config.prompt_length = prompt_length(tokenizer, config.text_prefix)
        own_length = saved.window if isinstance(saved, PooledConfig) else steps.max_length
        tokenizer.model_max_length = own_length or tokenizer.model_max_length
        self.max_length = choose_max_length(
            settings.model,
            self.model,
            tokenizer,
            settings.max_length,
            pairs=self._columns == 2,
            prefix=config.text_prefix,
            is_declared=getattr(config, "embeds_sentences", False)
            and settings.features != "pooled",
        )

    def _prepare_windows(self) -> None:
        """Let a pooled head read long texts whole, unless two texts share one input."""
        config, tokenizer = self.model.config, self.processor
        self._window = None
        if isinstance(config, PooledConfig):
            is_one_text = config.pairs_apart or self._reading == "document"
            if is_one_text and self._long_texts == "windows":
                self._window = self.max_length
            config.window = self._window
            config.window_ends = self._window and window_ends(tokenizer, config.text_prefix)
        tokenizer.model_max_length = max(self.max_length, LONGEST_TEXT if self._window else 0)

    @property
    def _batches(self) -> TextBatches:
        return TextBatches(self.processor, self.model.config, self._is_joined)

    @property
    def _is_joined(self) -> bool:
        return self._columns > 1 and self._reading == "document"

    def read_as(self, reading: ReadAs) -> TextModel:
        other = copy.copy(self)
        other._reading = reading
        other.readings = self.readings and tuple(dict.fromkeys((reading, *self.readings)))
        if isinstance(config := self.model.config, PooledConfig):
            apart = config.embeds_sentences and reading == "pair"
            other.model = with_new_head(self.model, pairs_apart=apart)
            other.processor = copy.copy(self.processor)
            other._prepare_windows()
        return other

    def resolved_settings(self) -> dict[str, Any]:
        resolved = {
            "max_length": self.max_length,
            "prefix": self.model.config.text_prefix,
            "read_as": self._columns > 1 and self._reading,
            "long_texts": "windows" if self._window else self._given_long_texts and "cut",
        }
        return {name: value for name, value in resolved.items() if value}

    def encode(self, split: Examples, notes: list[str]) -> EncodedSplit:
        counts = TokenCounts(self.processor, self._window)
        rows = self._batches.encode(split.inputs, counts)
        parts = (split.targets[start : start + CHUNK] for start in range(0, len(split), CHUNK))
        rows.labels = torch.cat([torch.tensor(self.head.encode(part)) for part in parts]).numpy()
        notes += [f"{split.path}: {note}" for note in counts.notes()]
        return EncodedSplit(rows, rows.lengths())

    def training_rows(self, split: EncodedSplit) -> EncodedSplit:
        texts, lengths = 1 + self._batches.apart, split.lengths or [0]
        most = max(_MOST_TRAINED_TOKENS // texts, self.max_length + 1)
        if max(lengths) <= texts * most:
            return split
        return EncodedSplit(
            ShortenedRows(split.rows, most), [min(n, texts * most) for n in lengths]
        )

    def defaults_for(self, train: EncodedSplit) -> TrainingDefaults:
        """A batch that is counted in rows has no bound on its size where a row has many windows."""
        lengths = train.lengths or [0]
        if max(lengths) <= (1 + self._batches.apart) * self.max_length:
            return self.defaults
        usual = self.defaults.batch_size * sum(lengths) // len(lengths)
        return replace(self.defaults, batch_tokens=min(usual, _MOST_TRAINED_TOKENS))

    def collate(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        return self._batches.collate(rows)

    def probe_problem(self) -> str | None:
        return self._problem

    def embed(self, rows: list[dict[str, Any]]) -> Tensor:
        return self.model.embed(**self.model_inputs(rows))[:, None]

    def centre_features(self, centre: Tensor) -> None:
        self.model.centre.copy_(centre)

    def head_tensors(self) -> list[Tensor]:
        return [*super().head_tensors(), self.model.centre]

    def head_inputs(self, features: Tensor) -> Tensor:
        return self.model.features(features)

    def class_names(self, train: Examples) -> Examples | None:
        names = list(self.model.config.id2label.values())
        texts = [(re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", " ", name).strip(),) for name in names]
        has_words = all(any(map(str.isalpha, text)) for (text,) in texts)
        if self._reading != "document" or self.head.kind == "regression" or not has_words:
            return None
        targets = names if self.head.kind == "classification" else [[name] for name in names]
        return Examples(train.path, texts, targets, [0] * len(names))

    def usage(self, folder: str) -> str:
        fields = {"folder": folder, "trust": self.trust_argument(), "answer": self.head.answer_code}
        return usage(self._batches, self._columns, self.model.config, **fields)

    def save(self, folder: Path) -> None:
        self.model.config.read_as = self._reading if self._columns > 1 else None
        super().save(folder)


def _defaults(config: Any, head: Head, probed: bool) -> TrainingDefaults:
    encoder = config.get_text_config()
    width = getattr(encoder, "hidden_size", 768)
    if probed:
        softer = _PROBE_TEMPERATURE if head.kind == "classification" else 1.0
        layers = getattr(encoder, "num_hidden_layers", 0)
        return replace(probe_defaults(width, layers), probe_temperature=softer)
    lr = 1e-4 if width <= 512 else 3e-5 if width <= 768 else 1e-5
    # A new head takes longer to tell many classes apart.
    lr, epochs = (2 * lr, 5) if config.num_labels > _MANY_CLASSES else (lr, 3)
    return TrainingDefaults(lr=lr, epochs=epochs, batch_size=32, weight_decay=0.01)
