"""The order of the training data."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch.utils.data import Dataset, Sampler

from torchdrop.tasks.model import EncodedSplit

# Sorting more batches at a time saves little more padding, and makes batches less random.
_BATCHES_SORTED_TOGETHER = 50


class SeededSampler(Sampler[int]):
    """A sampler that shuffles by seed and epoch alone, so every method sees the same batches.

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


class TokenBatches(Sampler[list[int]]):
    """Batches of at most ``tokens`` tokens, padding included, for one of ``ranks`` processes.

    Rows of one length are shuffled among themselves, so every epoch has the same number.
    """

    def __init__(self, split: EncodedSplit, tokens: int, seed: int, rank: int = 0, ranks: int = 1):
        self.lengths = np.asarray(split.lengths)
        self.ties = np.asarray(split.ties or split.lengths)
        self.seed, self.rank, self.ranks, self.epoch = seed, rank, ranks, 0
        self.starts = [0]
        for i, length in enumerate(np.sort(self.lengths).tolist()):
            if i > self.starts[-1] and (i + 1 - self.starts[-1]) * length > tokens:
                self.starts.append(i)

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return math.ceil(len(self.starts) / self.ranks)

    def __iter__(self) -> Iterator[list[int]]:
        rng = np.random.default_rng([self.seed, self.epoch])
        order = np.lexsort((rng.random(len(self.lengths)), self.ties, self.lengths))
        batches = np.split(order, self.starts[1:])
        # Every process must take as many steps, so the first few batches may come again.
        turns = np.resize(rng.permutation(len(batches)), len(self) * self.ranks)
        return (batches[i].tolist() for i in turns[self.rank :: self.ranks])


class SeededRows(Dataset[dict[str, Any]]):
    """Gives each row a seed for its augmentation, which then depends on no other random draw."""

    def __init__(self, rows: Any, seed: int) -> None:
        self.rows, self.seed, self.epoch = rows, seed, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        (seed,) = np.random.SeedSequence([self.seed, self.epoch, index]).generate_state(1)
        return {**self.rows[index], "seed": int(seed)}
