"""Turns a batch of sources into translations, for scoring and for prediction alike."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import LogitsProcessor, LogitsProcessorList

from torchdrop.tasks.common.loading import quietly
from torchdrop.tasks.common.tokenization import position_limit


class _EndAt(LogitsProcessor):
    """Ends each hypothesis at a length set by its own source, whatever else is in the batch."""

    def __init__(self, bounds: Tensor, end: int) -> None:
        self.bounds, self.end = bounds, end

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        beams = len(scores) // len(self.bounds)
        is_due = (self.bounds <= input_ids.shape[1]).repeat_interleave(beams)
        is_other = torch.arange(scores.shape[1], device=scores.device) != self.end
        return scores.masked_fill(is_due[:, None] & is_other, -torch.inf)


def search(model: Any, batch: Mapping[str, Tensor], beams: int, end: int) -> Tensor:
    """Return the best hypothesis for each source. Each begins with the decoder's start token."""
    # Without a bound, a model that has not learnt to stop takes very long.
    bounds = (2 * batch["attention_mask"].sum(1) + 10).clamp(
        max=(position_limit(model) or 10**9) - 1
    )
    with quietly():
        return model.generate(
            input_ids=batch["input_ids"],
            attention_mask=batch["attention_mask"],
            num_beams=beams,
            do_sample=False,
            max_new_tokens=int(bounds.max()),
            logits_processor=LogitsProcessorList([_EndAt(bounds, end)]),
            use_cache=True,
        )


def decode(tokenizer: Any, ids: Any) -> list[str]:
    ids = np.where(ids < 0, tokenizer.pad_token_id, ids)  # outputs are padded with -100
    return [text.strip() for text in tokenizer.batch_decode(ids, skip_special_tokens=True)]
