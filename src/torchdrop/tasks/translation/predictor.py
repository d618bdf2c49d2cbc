"""Runs a saved translation model over new texts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForSeq2SeqLM

import torchdrop as td
from torchdrop.tasks.common.tokenization import TokenCounts, load_tokenizer
from torchdrop.tasks.predictor import Inputs, Predictor, RowPrediction
from torchdrop.tasks.translation.bleu import NgramCounter
from torchdrop.tasks.translation.search import decode, search


class TranslationPredictor(Predictor):
    counts: TokenCounts

    def __init__(self, folder: str, settings: Mapping[str, Any], trust: bool) -> None:
        super().__init__(folder, AutoModelForSeq2SeqLM, trust)
        self.tokenizer, self._settings = load_tokenizer(folder, trust), settings
        self.prefix, self.beams = settings["prefix"], settings["beams"]
        self.counts = TokenCounts(self.tokenizer)

    def answers(self, found: Sequence[RowPrediction], targets: Sequence[Any]) -> dict[str, Any]:
        counter = NgramCounter(self._settings["target"], self._settings.get("bleu_tokenize"))
        texts = [row.prediction for row in found]
        return counter.count(texts, list(targets)) | {"predicted": np.array(texts)}

    @torch.no_grad()
    def predict(self, inputs: Inputs, samples: int | None) -> list[RowPrediction]:
        texts = [self.prefix + text for (text,) in inputs]
        batch = self.tokenizer(texts, truncation=True, padding=True, return_tensors="pt")
        for ids, is_token in zip(batch["input_ids"], batch["attention_mask"].bool(), strict=True):
            own = ids[is_token].tolist()
            self.counts.add(own, len(own) == self.tokenizer.model_max_length)
        batch = {k: batch[k].to(self.model.device) for k in ("input_ids", "attention_mask")}
        written = search(self.model, batch, self.beams, self.tokenizer.eos_token_id)
        # The model reads its own translation again, up to the first end token.
        batch["decoder_input_ids"], tokens = written[:, :-1], written[:, 1:]
        ends = (tokens == self.tokenizer.eos_token_id).long()
        real = ends.cumsum(1) - ends == 0

        def per_token(values: Tensor) -> Tensor:
            return values.masked_fill(~real, 0).sum(1) / real.sum(1)

        logits = self.model(**batch, use_cache=False).logits.float()
        picked = logits.gather(-1, tokens[..., None])[..., 0] - logits.logsumexp(-1)
        columns = [decode(self.tokenizer, written.cpu().numpy()), per_token(picked).exp().tolist()]
        if samples is not None:
            sampled = td.mc_predict(self.model, {**batch, "use_cache": False}, samples)
            columns.append(per_token(sampled.entropy).tolist())
        return [RowPrediction(*row) for row in zip(*columns, strict=True)]
