"""Pads batches to a few shapes, since ``torch.compile`` builds a graph for each."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchdrop.tasks.model import EncodedSplit, TaskModel
from torchdrop.training.batches import Batch, Collate

_QUANTILES = (0.35, 0.7, 0.92, 1.0)
"""The shares of the rows that fit into each width. Long rows are few, and vary most."""
_MULTIPLE = 8
"""A GPU's matrix kernels are fastest at multiples of this."""


@dataclass(frozen=True)
class FixedShapes:
    """The widths, in tokens, to which the batches of one training are padded. Images have none."""

    task_model: TaskModel
    widths: tuple[int, ...]
    texts_a_row: int
    """2 for pairs that are encoded apart, whose lengths count both texts."""

    @classmethod
    def of(cls, task_model: TaskModel, splits: Sequence[EncodedSplit]) -> FixedShapes:
        lengths = [length for split in splits for length in split.lengths or ()]
        if not lengths:
            return cls(task_model, (), 1)
        texts = task_model.collate([splits[0].rows[0]])["input_ids"].shape[:-1].numel()
        widths = np.quantile(lengths, _QUANTILES, method="higher") // texts
        # No wider than the longest row, which may be at the model's limit.
        widths = np.minimum(-(-widths // _MULTIPLE) * _MULTIPLE, widths[-1])
        return cls(task_model, tuple(np.unique(widths).tolist()), texts)

    def width_for(self, tokens: int) -> int:
        return next((width for width in self.widths if width >= tokens), tokens)

    def padded_length(self, length: int) -> int:
        return self.width_for(length // self.texts_a_row) * self.texts_a_row

    def collate(self, collate: Collate, rows: list[Any]) -> Batch:
        batch = collate(rows)
        return self.task_model.padded(batch, self.width_for) if self.widths else batch
