"""Runs a saved token classifier over new texts."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForTokenClassification

import torchdrop as td
from torchdrop.data.cells import Records
from torchdrop.tasks.common.labelled.heads import ClassificationHead
from torchdrop.tasks.common.tokenization import load_tokenizer
from torchdrop.tasks.predictor import Inputs, Predictor, RowPrediction
from torchdrop.tasks.tokens.scoring import compare_entities
from torchdrop.tasks.tokens.tags import find_entities
from torchdrop.tasks.tokens.windows import Window, WindowCutter
from torchdrop.tasks.tokens.words import Sentence, Word, find_words


class TokensPredictor(Predictor):
    def __init__(self, folder: str, max_length: int, trust: bool) -> None:
        super().__init__(folder, AutoModelForTokenClassification, trust)
        self.cutter = WindowCutter(load_tokenizer(folder, trust), max_length)
        self._head = ClassificationHead(
            [tag for _, tag in sorted(self.model.config.id2label.items())]
        )
        self._unknown = self._words = 0

    def notes(self) -> list[str]:
        return self.cutter.unknown_notes(self._unknown, self._words)

    @torch.no_grad()
    def predict(self, inputs: Inputs, samples: int | None) -> list[RowPrediction]:
        words = [find_words(text) for (text,) in inputs]
        pieces = self.cutter.pieces([[word.text for word in some] for some in words])
        self._unknown += sum(some.count([self.cutter.unknown]) for some in pieces)
        self._words += sum(map(len, words))
        windows = [window for some in pieces for window in self.cutter.cut(some)]
        # Long texts make more windows than one batch should hold.
        batches = [windows[i : i + len(inputs)] for i in range(0, len(windows), len(inputs))]
        scored = zip(*(self._score_words(batch, samples) for batch in batches), strict=True)
        parts = (torch.cat(part).split(list(map(len, words))) for part in scored)
        found = []
        for (text,), some, logits, vectors, entropy in zip(inputs, words, *parts, strict=True):
            chances = logits.softmax(-1)
            row = RowPrediction(
                self._spans(text, some, chances),
                float(chances.amax(-1).min()) if some else None,
                float(entropy.mean()) if samples and some else None,
            )
            vector = vectors.sum(0) / max(1, len(some))
            found.append(row._replace(logits=logits.numpy(), vector=vector.numpy()))
        return found

    def answers(self, found: Sequence[RowPrediction], targets: Sequence[Any]) -> dict[str, Any]:
        labels = [np.array(self._head.encode(tags)) for tags in targets]
        return compare_entities([row.logits for row in found], labels, self._head.names)

    def outputs(self, found: Sequence[RowPrediction], targets: Sequence[Any]) -> tuple[Any, Any]:
        labels = self._head.encode(list(chain.from_iterable(targets)))
        return np.concatenate([row.logits for row in found]), np.array(labels)

    def _score_words(self, windows: list[Window], samples: int | None) -> tuple[Tensor, ...]:
        """Return each word's logits, its features, and its sub-models' entropy, or else 0."""
        padded = self.cutter.pad([window.input_ids for window in windows])
        batch = {name: value.to(self.model.device) for name, value in padded.items()}
        is_word = torch.zeros(padded["input_ids"].shape, dtype=torch.bool)
        for row, window in zip(is_word, windows, strict=True):
            row[window.positions] = True
        logits, vectors = self.run(batch)
        entropy = torch.zeros(is_word.shape)
        if samples:
            entropy = td.mc_predict(self.model, batch, samples, kind="classification").entropy.cpu()
        return logits[is_word], (logits if vectors is None else vectors)[is_word], entropy[is_word]

    def _spans(self, text: str, words: list[Word], probabilities: Tensor) -> Records:
        confidence, ids = probabilities.max(-1)
        spans = Records()
        for first, end, label in find_entities([self._head.names[i] for i in ids.tolist()]):
            start, stop = words[first].start, words[end - 1].end
            span = {"label": label, "text": text[start:stop], "start": start, "end": stop}
            if isinstance(text, Sentence):
                span |= {"start_word": first, "end_word": end}
            spans.append(span | {"confidence": round(float(confidence[first:end].min()), 6)})
        return spans
