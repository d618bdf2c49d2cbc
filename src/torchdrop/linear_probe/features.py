"""Computes the features of a frozen model, once for each row."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchdrop.errors import TorchdropError

Embed = Callable[[list[Any]], Sequence[Tensor] | Tensor]
"""Runs a model on a batch of rows, and returns a tensor for each."""

_ROWS_AT_ONCE = 32
_IMAGES_AT_ONCE = 8
_TOKENS_AT_ONCE = 1024
_SORTED_TOGETHER = 256


class Features:
    """The features of some encoded rows, on the CPU. Rows are named by their positions.

    Args:
        lengths: Each row's number of tokens, or None where all rows cost the same.
    """

    def __init__(self, embed: Embed, rows: Any, lengths: Sequence[int] | None) -> None:
        self._embed, self._rows, self._lengths = embed, rows, lengths
        self._known: dict[int, Tensor] = {}

    @torch.no_grad()
    def compute(self, rows: Sequence[int], is_late: Callable[[], bool] = bool) -> list[int]:
        """Compute these rows' features, roughly in order. Return the rows that now have them.

        It stops after the first batch at which ``is_late`` is true.

        Raises:
            TorchdropError: If a feature is NaN or infinite.
        """
        for batch in self._batches([row for row in rows if row not in self._known]):
            outputs = self._embed([self._rows[row] for row in batch])
            joined = torch.cat(list(outputs)).to("cpu", torch.float32)
            if not joined.isfinite().all():
                raise TorchdropError(
                    "The model's features are NaN or infinite. Choose another --model."
                )
            self._known.update(zip(batch, joined.split(list(map(len, outputs))), strict=True))
            if is_late():
                break
        return [row for row in rows if row in self._known]

    def __getitem__(self, rows: Sequence[int]) -> list[Tensor]:
        return [self._known[row] for row in self.compute(rows)]

    def _batches(self, rows: list[int]) -> Iterator[list[int]]:
        """Group rows of about one length, which need little padding."""
        for start in range(0, len(rows), _SORTED_TOGETHER):
            group, size = rows[start : start + _SORTED_TOGETHER], _IMAGES_AT_ONCE
            if self._lengths:
                group.sort(key=self._lengths.__getitem__, reverse=True)
            while group:
                if self._lengths:
                    size = min(_ROWS_AT_ONCE, _TOKENS_AT_ONCE // max(1, self._lengths[group[0]]))
                yield group[: size or 1]
                group = group[size or 1 :]
