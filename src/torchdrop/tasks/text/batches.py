"""Tokenises texts and pairs, and pads them into batches, for training and for prediction."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

_INPUTS = ("input_ids", "attention_mask")


def tokenize(
    tokenizer: Any, inputs: Sequence[tuple[str, ...]], apart: bool, prefix: str
) -> tuple[Any, int]:
    """Return the model's inputs as lists by name, and the number of texts that were cut.

    With ``apart``, each row holds two lists of tokens: one for each text of its pair.
    """
    inputs = [tuple(prefix + text for text in row) for row in inputs]
    if apart:
        tokens = tokenizer([text for pair in inputs for text in pair], truncation=True)
        columns = {n: list(zip(tokens[n][::2], tokens[n][1::2], strict=True)) for n in _INPUTS}
    else:
        tokens = tokenizer(*map(list, zip(*inputs, strict=True)), truncation=True)
        columns = dict(tokens)
    return columns, sum(bool(encoding.overflowing) for encoding in tokens.encodings or ())


def pad(tokenizer: Any, columns: dict[str, Any], apart: bool) -> dict[str, torch.Tensor]:
    """Turn what ``tokenize`` returned into tensors."""
    if apart:
        columns = {name: [text for pair in columns[name] for text in pair] for name in _INPUTS}
    batch = {name: torch.tensor(values) for name, values in tokenizer.pad(columns).items()}
    return {name: v.unflatten(0, (-1, 2)) for name, v in batch.items()} if apart else batch
