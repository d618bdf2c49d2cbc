"""A saved model's answers: the prediction, its confidence, and its Monte Carlo uncertainty."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import transformers as hf
from torch import Tensor

import torchdrop as td
from torchdrop.data.images import load_image
from torchdrop.tasks.images import load_processor, to_pixels
from torchdrop.tasks.pretrained import load_config, load_weights
from torchdrop.tasks.search import decode, search
from torchdrop.tasks.tokens import load_tokenizer

Inputs = Sequence[tuple[Any, ...]]


class Answer(NamedTuple):
    prediction: Any = None
    confidence: float | None = None
    uncertainty: float | None = None


class Predictor(ABC):
    """The prediction and its confidence are the dense model's, with or without samples."""

    def __init__(self, folder: str, auto_class: Any, trust: bool) -> None:
        self.model = load_weights(folder, auto_class, load_config(folder, trust), trust).eval()

    @abstractmethod
    def answer(self, inputs: Inputs, samples: int | None) -> list[Answer]: ...


class HeadPredictor(Predictor):
    def __init__(self, folder: str, task: str, images: bool, trust: bool) -> None:
        text, image = hf.AutoModelForSequenceClassification, hf.AutoModelForImageClassification
        super().__init__(folder, image if images else text, trust)
        self.processor = (load_processor if images else load_tokenizer)(folder, trust)
        self.task, self.images = task, images

    @torch.no_grad()
    def answer(self, inputs: Inputs, samples: int | None) -> list[Answer]:
        batch = {name: value.to(self.model.device) for name, value in self._batch(inputs).items()}
        answers = [self._read(logits) for logits in self.model(**batch).logits.float().cpu()]
        if samples is None:
            return answers
        sampled = td.mc_predict(self.model, batch, samples, kind=self.task)
        spread = sampled.std.flatten() if self.task == "regression" else sampled.entropy
        return [a._replace(uncertainty=u) for a, u in zip(answers, spread.tolist(), strict=True)]

    def _batch(self, inputs: Inputs) -> Any:
        if self.images:
            images = (load_image(source, "An image") for (source,) in inputs)
            return {"pixel_values": to_pixels(self.processor, images)}
        columns = map(list, zip(*inputs, strict=True))
        return self.processor(*columns, truncation=True, padding=True, return_tensors="pt")

    def _read(self, logits: Tensor) -> Answer:
        names = self.model.config.id2label
        if self.task == "regression":
            return Answer(float(logits))
        if self.task == "multilabel":
            chosen = [names[i] for i, logit in enumerate(logits.tolist()) if logit > 0]
            return Answer(chosen, float(logits.abs().sigmoid().prod()))
        return Answer(names[int(logits.argmax())], float(logits.softmax(-1).max()))


class TranslationPredictor(Predictor):
    def __init__(self, folder: str, prefix: str, beams: int, trust: bool) -> None:
        super().__init__(folder, hf.AutoModelForSeq2SeqLM, trust)
        self.tokenizer, self.prefix, self.beams = load_tokenizer(folder, trust), prefix, beams

    @torch.no_grad()
    def answer(self, inputs: Inputs, samples: int | None) -> list[Answer]:
        texts = [self.prefix + text for (text,) in inputs]
        batch = self.tokenizer(texts, truncation=True, padding=True, return_tensors="pt")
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
        return [Answer(*row) for row in zip(*columns, strict=True)]
