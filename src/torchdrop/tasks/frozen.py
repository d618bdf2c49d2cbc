"""Computes the features of a frozen model, on which a probe is fitted."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchdrop.errors import TorchdropError
from torchdrop.tasks import cache
from torchdrop.tasks.defaults import TrainingDefaults
from torchdrop.tasks.model import EncodedSplit, TaskModel, last_linear

_ROWS_AT_ONCE = 32
_TOKENS_AT_ONCE = 4096


def probe_defaults(width: int) -> TrainingDefaults:
    """Return the settings for fine-tuning from a probe, for features of this width."""
    lr = 1e-4 if width <= 512 else 3e-5
    return TrainingDefaults(lr=lr, epochs=3, batch_size=16, weight_decay=0.01)


@torch.no_grad()
def frozen_features(
    task_model: TaskModel,
    split: EncodedSplit,
    contents: Sequence[Any],
    embed: Callable[[dict[str, Any]], Sequence[Tensor] | Tensor],
    variant: Any = None,
) -> list[Tensor]:
    """Return each row's features on the CPU, in eval mode. Rows seen before come from a cache.

    Args:
        contents: For each row, a value whose ``repr`` is equal for equal inputs to the model.
        embed: Takes a batch without its labels, and returns a tensor for each row.
        variant: All that the features depend on, besides the weights and the contents.

    Raises:
        TorchdropError: If a feature is NaN or infinite.
    """
    model = task_model.model
    owner = cache.digest(type(model).__name__, _weight_sums(model), variant)
    keys = [cache.digest(owner, content) for content in contents]
    found = {key: cache.get(key) for key in keys}
    missing = {key: row for row, key in enumerate(keys) if found[key] is None}
    was_training = model.training
    model.eval()
    try:
        for rows in _batches(list(missing.values()), split.lengths):
            batch = task_model.collate([split.rows[row] for row in rows])
            outputs = embed({k: v.to(model.device) for k, v in batch.items() if k != "labels"})
            for row, output in zip(rows, outputs, strict=True):
                # A copy, since a view would keep its whole batch alive.
                found[keys[row]] = vector = output.to("cpu", torch.float32, copy=True)
                if not vector.isfinite().all():
                    raise TorchdropError(
                        "The model's features are NaN or infinite. Choose another --model."
                    )
                cache.put(keys[row], vector, vector.nbytes)
    finally:
        model.train(was_training)
    return [found[key] for key in keys]


def head_input(model: nn.Module, batch: dict[str, Any]) -> Tensor:
    """Run the model, and return what its last linear layer receives."""
    seen: list[Tensor] = []
    with last_linear(model).register_forward_pre_hook(lambda _, args: seen.append(args[0])):
        model(**batch)
    return seen[-1]


def _weight_sums(model: nn.Module) -> list[float]:
    """Tell models apart by all weights but the head's. A name would miss a rewritten folder."""
    head = last_linear(model)
    return [float(p.sum()) for m in model.modules() if m is not head for p in m.parameters(False)]


def _batches(rows: list[int], lengths: list[int] | None) -> Iterator[list[int]]:
    """Group rows of about one length, the longest first."""
    if lengths is not None:
        rows = sorted(rows, key=lengths.__getitem__, reverse=True)
    start = 0
    while start < len(rows):
        longest = max(1, lengths[rows[start]]) if lengths else 1
        size = max(1, min(_ROWS_AT_ONCE, _TOKENS_AT_ONCE // longest))
        yield rows[start : start + size]
        start += size
