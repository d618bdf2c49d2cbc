"""The order of the training data."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
from torch.utils.data import Sampler

# Sorting more batches at a time saves little more padding, and makes batches less random.
_BATCHES_SORTED_TOGETHER = 50


class SeededSampler(Sampler[int]):
    """Shuffles by seed and epoch alone, so every method sees the same batches.

    Given ``lengths``, each batch holds rows of about the same length, which need little padding.
    """

    def __init__(self, size: int, batch_size: int, seed: int, lengths: Sequence[int] | None):
        self.size, self.batch_size, self.seed, self.epoch = size, batch_size, seed, 0
        self.lengths = None if lengths is None else np.asarray(lengths)

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self.size

    def __iter__(self) -> Iterator[int]:
        rng = np.random.default_rng([self.seed, self.epoch])
        order = rng.permutation(self.size)
        if self.lengths is not None:
            # The short batch stays last, or every batch after it would straddle two groups.
            full = order[: self.size - self.size % self.batch_size]
            span = self.batch_size * _BATCHES_SORTED_TOGETHER
            for start in range(0, len(full), span):
                group = full[start : start + span]
                group[:] = group[np.argsort(self.lengths[group], kind="stable")]
            full[:] = rng.permutation(full.reshape(-1, self.batch_size)).ravel()
        return iter(order.tolist())
