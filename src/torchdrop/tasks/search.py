"""Turns a batch of sources into translations, for scoring and for prediction alike."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from torchdrop.tasks.pretrained import quietly
from torchdrop.tasks.tokens import position_limit


def search(model: Any, batch: Mapping[str, Tensor], beams: int) -> Tensor:
    """The best hypothesis for each source, after the token that the decoder starts from."""
    # fairseq's bound. Without one, a model that has not learnt to stop takes very long.
    longest = min(2 * batch["input_ids"].shape[1] + 10, (position_limit(model) or 10**9) - 1)
    with quietly():
        return model.generate(
            input_ids=batch["input_ids"],
            attention_mask=batch["attention_mask"],
            num_beams=beams,
            do_sample=False,
            max_new_tokens=longest,
            use_cache=True,
        )


def decode(tokenizer: Any, ids: Any) -> list[str]:
    ids = np.where(ids < 0, tokenizer.pad_token_id, ids)  # the Trainer pads with -100
    return [text.strip() for text in tokenizer.batch_decode(ids, skip_special_tokens=True)]
