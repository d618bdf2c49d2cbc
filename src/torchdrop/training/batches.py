"""The batches of a training and their order, with and without unlabelled rows."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from accelerate.data_loader import BatchSamplerShard
from torch.utils.data import BatchSampler, DataLoader, Dataset, Sampler

from torchdrop.tasks.model import EncodedSplit
from torchdrop.training import distributed

# Sorting more batches at a time saves little more padding, and makes batches less random.
_BATCHES_SORTED_TOGETHER = 50
UNLABELLED_PER_ROW = 2

Batch = dict[str, torch.Tensor]
Collate = Callable[[list[Any]], Any]


def load_batches(
    rows: Any, order: list[list[int]], collate: Collate, workers: int, pins: bool = False
) -> Iterator[Batch]:
    """Make the batches that ``order`` lists. Only ``workers`` above 0 start other processes."""
    # With a generator of its own, the loader leaves the stream of the dropout masks alone.
    options: dict[str, Any] = {"num_workers": workers, "generator": torch.Generator()}
    return iter(
        DataLoader(rows, batch_sampler=order, collate_fn=collate, pin_memory=pins, **options)
    )


@dataclass(frozen=True)
class Batches:
    """This process's batches for each update of a training."""

    rows: Any
    collate: Collate
    sampler: SeededSampler | TokenBatches
    batch_size: int
    accumulate: int
    workers: int
    pins: bool
    """Whether batches go into pinned memory, from which a GPU copies while the host goes on."""

    def order(self, epoch: int) -> list[list[list[int]]]:
        """Start an epoch, and return the rows of each batch of each of its updates."""
        self.sampler.set_epoch(epoch)
        if isinstance(self.rows, SeededRows | RowsWithUnlabelled):
            self.rows.set_epoch(epoch)
        batches: Any = self.sampler
        if isinstance(self.sampler, SeededSampler):
            batches = BatchSampler(self.sampler, self.batch_size, drop_last=False)
            if distributed.count() > 1:
                batches = BatchSamplerShard(batches, distributed.count(), distributed.rank())
        batches, size = list(batches), self.accumulate
        return [batches[start : start + size] for start in range(0, len(batches), size)]

    def load(self, updates: list[list[list[int]]]) -> Iterator[list[Batch]]:
        """Make the batches of these updates."""
        order = [rows for update in updates for rows in update]
        batches = load_batches(self.rows, order, self.collate, self.workers, self.pins)
        return (list(itertools.islice(batches, len(update))) for update in updates)

    def from_step(self, step: int) -> Iterator[list[Batch]]:
        """Yield each update's batches without end, beginning after ``step`` updates."""
        first, done = divmod(step, len(self.order(0)))
        for epoch in itertools.count(first):
            if not done:  # stored runs' masks depend on this draw at the start of each epoch
                torch.empty((), dtype=torch.int64).random_()
            yield from self.load(self.order(epoch)[done:])
            done = 0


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


class RowsWithUnlabelled(Dataset[list[dict[str, Any]]]):
    """Gives each labelled row two unlabelled ones, which depend on the seed and the epoch alone.

    They travel with their row, so an update has the same ones however it is split into batches
    and over processes. All unlabelled rows are used before any comes again. Short ones go with
    short labelled rows, so batches that are grouped by length still need little padding.
    """

    def __init__(self, labelled: EncodedSplit, unlabelled: EncodedSplit, seed: int) -> None:
        self.labelled, self.unlabelled, self.seed = labelled, unlabelled, seed
        self.set_epoch(0)

    def set_epoch(self, epoch: int) -> None:
        for rows in self.labelled.rows, self.unlabelled.rows:
            if isinstance(rows, SeededRows):
                rows.set_epoch(epoch)
        size, count = len(self.unlabelled.rows), UNLABELLED_PER_ROW * len(self)
        # The epoch takes its stretch of an endless series of shuffles.
        first, start = divmod(epoch * count, size)
        shuffles = [
            np.random.default_rng([self.seed, first + i, 1]).permutation(size)
            for i in range(math.ceil((start + count) / size))
        ]
        drawn = np.concatenate(shuffles)[start : start + count]
        places = np.arange(len(self))
        if self.labelled.lengths is not None and self.unlabelled.lengths is not None:
            drawn = drawn[np.argsort(np.asarray(self.unlabelled.lengths)[drawn], kind="stable")]
            places = np.argsort(np.argsort(self.labelled.lengths, kind="stable"))
        self._partners = drawn.reshape(len(self), UNLABELLED_PER_ROW)[places]

    def __len__(self) -> int:
        return len(self.labelled.rows)

    def __getitem__(self, index: int) -> list[dict[str, Any]]:
        partners = (self.unlabelled.rows[i] for i in self._partners[index].tolist())
        return [self.labelled.rows[index], *partners]


def collate_with_unlabelled(collate: Collate, items: list[Any]) -> Any:
    """Batch the items of ``RowsWithUnlabelled``, labelled rows first. Plain rows pass as well."""
    if isinstance(items[0], list):
        items = [row for rows in zip(*items, strict=True) for row in rows]
    return collate(items)
