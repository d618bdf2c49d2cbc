"""Loads or builds an encoder-decoder, and makes its batches."""

from __future__ import annotations

from array import array
from collections import Counter
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING, AutoModelForSeq2SeqLM

from torchdrop.data.corpus import Corpus
from torchdrop.data.examples import Examples
from torchdrop.errors import TorchdropError
from torchdrop.settings import TrainingSettings
from torchdrop.tasks.common.defaults import TrainingDefaults
from torchdrop.tasks.common.loading import load_config, load_weights
from torchdrop.tasks.common.tokenization import (
    CHUNK,
    choose_max_length,
    load_tokenizer,
    position_limit,
    unknown_note,
)
from torchdrop.tasks.model import EncodedSplit, LossFn, TaskModel
from torchdrop.tasks.translation.bleu import NgramCounter
from torchdrop.tasks.translation.languages import default_prefix, set_languages
from torchdrop.tasks.translation.scratch import TRANSFORMERS, build_transformer
from torchdrop.tasks.translation.search import decode, search

_BEAMS = 5
_USAGE = '''\
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

folder = {folder!r}
tokenizer = AutoTokenizer.from_pretrained(folder{trust})
model = AutoModelForSeq2SeqLM.from_pretrained(folder{trust})


def translate(text):
    ids = tokenizer({prefix}text, truncation=True, return_tensors="pt").input_ids
    most = {most}
    written = model.generate(ids, num_beams={beams}, do_sample=False, max_length=most)
    return tokenizer.decode(written[0], skip_special_tokens=True).strip()


def predict(inputs):
    """Take a list of texts."""
    return [translate(text) for text in inputs]
'''


class _Pairs:
    """The tokens of sources and targets, in one array, so that millions of pairs fit in memory."""

    def __init__(self) -> None:
        self._tokens, self._starts = array("i"), array("q", [0])

    def append(self, source: list[int], target: list[int]) -> None:
        for side in source, target:
            self._tokens.extend(side)
            self._starts.append(len(self._tokens))

    def __len__(self) -> int:
        return len(self._starts) // 2

    def __getitem__(self, row: int) -> dict[str, list[int]]:
        start, middle, end = (self._starts[2 * row + i] for i in range(3))
        source, target = self._tokens[start:middle], self._tokens[middle:end]
        return {"input_ids": source.tolist(), "labels": target.tolist()}


class TranslationModel(TaskModel):
    generates = labels_tokens = True

    def __init__(self, settings: TrainingSettings, corpus: Corpus) -> None:
        name, source, target = settings.model, corpus.input_columns[0], corpus.label_column
        self.counter = NgramCounter(target, settings.bleu_tokenize)
        if name in TRANSFORMERS:
            train = corpus.splits["train"]
            texts = chain((text for (text,) in train.inputs), train.targets)
            self.model, self.processor, self.defaults = build_transformer(
                name, texts, settings.vocab_size
            )
        else:
            self._load_pretrained(name, settings)
            set_languages(self.model, self.processor, source, target)
        self.prefix = settings.prefix
        if self.prefix is None:
            self.prefix = default_prefix(self.model.config, source, target)
        self.beams = settings.beams or _BEAMS
        self.max_length = choose_max_length(name, self.model, self.processor, settings.max_length)
        self.model.generation_config.update(num_beams=self.beams, max_length=self.max_length)

    def _load_pretrained(self, name: str, settings: TrainingSettings) -> None:
        if settings.vocab_size is not None:
            raise TorchdropError(f"--vocab-size is for scratch/transformer: {name} has its own.")
        trust = settings.trust_remote_code
        config = load_config(name, trust)
        if type(config) not in MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING and not trust:
            raise TorchdropError(
                f"{name!r}, a {config.model_type} model, cannot translate. Choose an "
                "encoder-decoder such as google-t5/t5-small, or scratch/transformer."
            )
        self.model = load_weights(name, AutoModelForSeq2SeqLM, config, trust)
        self.processor = load_tokenizer(name, trust)
        lr = 3e-4 if "t5" in config.model_type else 5e-5
        self.defaults = TrainingDefaults(lr, 3, 32, 0.01, batch_tokens=2048, label_smoothing=0.1)

    def resolved_settings(self) -> dict[str, Any]:
        return {
            "max_length": self.max_length,
            "prefix": self.prefix,
            "beams": self.beams,
            "bleu_tokenize": self.counter.tokenize,
        }

    def probe_problem(self) -> str | None:
        return "A translation model writes text, and has no linear head to fit."

    def usage(self, folder: str) -> str:
        most, limit = "2 * ids.shape[1] + 10", position_limit(self.model)
        return _USAGE.format(
            folder=folder,
            trust=self.trust_argument(),
            prefix=f"{self.prefix!r} + " if self.prefix else "",
            most=f"min({most}, {limit - 1})" if limit else most,
            beams=self.beams,
        )

    def result_fields(self, answers: dict[str, Any]) -> dict[str, Any]:
        return {"bleu_signature": self.counter.bleu_signature()}

    def loss_fn(self, train: Examples, balanced: bool, smoothing: float) -> LossFn | None:
        return partial(cross_entropy, label_smoothing=smoothing) if smoothing else None

    def encode(self, split: Examples, notes: list[str]) -> EncodedSplit:
        pairs, lengths, ties, cut = _Pairs(), [], [], 0
        unknown, total = Counter[str](), Counter[str]()
        for start in range(0, len(split), CHUNK):
            texts = [f"{self.prefix}{text}" for (text,) in split.inputs[start : start + CHUNK]]
            sources = self.processor(texts, truncation=True)["input_ids"]
            texts = split.targets[start : start + CHUNK]
            targets = self.processor(text_target=texts, truncation=True)["input_ids"]
            for source, target in zip(sources, targets, strict=True):
                pairs.append(source, target)
                lengths.append(max(len(source), len(target)))
                ties.append(len(source) - len(target))
                cut += lengths[-1] == self.max_length
            for side, rows in {"sources": sources, "targets": targets}.items():
                unknown[side] += sum(ids.count(self.processor.unk_token_id) for ids in rows)
                total[side] += sum(map(len, rows))
        for side in total:
            if note := unknown_note(self.processor, unknown[side], total[side]):
                notes.append(f"{split.path}: in the {side}, {note}")
        if cut:
            notes.append(
                f"{split.path}: {cut:,} pair(s) reach the cut at {self.max_length} tokens."
            )
        return EncodedSplit(pairs, lengths, ties, split.targets)

    def collate(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        sources = [torch.tensor(row["input_ids"]) for row in rows]
        labels = [torch.tensor(row["labels"]) for row in rows]
        pad = partial(pad_sequence, batch_first=True)
        return {
            "input_ids": pad(sources, padding_value=self.processor.pad_token_id),
            "attention_mask": pad([torch.ones_like(source) for source in sources]),
            "labels": pad(labels, padding_value=-100),
        }

    def generate(self, batch: dict[str, Tensor], final: bool) -> Tensor:
        return search(self.model, batch, self.beams if final else 1, self.processor.eos_token_id)

    def answers(self, prediction: Any, split: EncodedSplit) -> dict[str, Any]:
        texts = decode(self.processor, prediction.predictions)
        return self.counter.count(texts, split.references) | {"predicted": np.array(texts)}
