"""One run as a worker does it, on this machine or another."""

from __future__ import annotations

import os
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from torchdrop.data.corpus import Corpus
from torchdrop.errors import TorchdropError, TorchdropWarning
from torchdrop.settings import Settings
from torchdrop.study.comparison.plan import RunId
from torchdrop.training.reporter import Reporter
from torchdrop.training.run import read, run

# Short runs are quicker to repeat than to checkpoint.
_SECONDS_BETWEEN_CHECKPOINTS = 120


@dataclass(frozen=True)
class Job:
    slot: RunId
    shared: Settings
    folds: int | None
    out: Path
    digest: str
    threads: int
    save_model: bool
    directory: Path
    """Where relative paths start from."""

    @property
    def settings(self) -> Settings:
        method, seed, fold = self.slot
        if fold is None:
            return replace(self.shared, method=method, seed=seed)
        # Each seed deals its own folds, so that the luck of the deal counts as seed noise.
        held = f"{fold}/{self.folds}"
        return replace(self.shared, method=method, seed=seed, split_seed=seed, fold=held)


class Ending(NamedTuple):
    error: str | None = None
    final: bool = False
    warnings: tuple[str, ...] = ()


Event = tuple[Job, float | Ending]
"""The share of a job that is done, or how it ended."""


class _Progress(Reporter):
    def __init__(self, tell: Callable[[float], None]) -> None:
        self._tell, self._told = tell, time.monotonic()

    def progress(self, step: int, steps: int) -> None:
        if time.monotonic() - self._told > 1:
            self._told = time.monotonic()
            self._tell(step / steps)


@lru_cache(maxsize=1)
def _corpus(settings: Settings, digest: str) -> Corpus:
    corpus = read(settings)
    if corpus.digest() != digest:
        raise TorchdropError("The data has changed since the comparison began. Put it back.")
    return corpus


def perform(job: Job, tell: Callable[[float], None] = lambda share: None) -> Ending:
    """Do a run. Whatever goes wrong is returned, since the other runs can go on."""
    import torch

    from torchdrop.training.trainer import DivergedError

    if not (job.directory / job.out).is_dir():
        return Ending(
            f"A worker cannot see {job.directory / job.out}. The data and --out must be on a disk "
            "that all machines share, at the same path."
        )
    torch.set_num_threads(job.threads)
    error, final = None, False
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", TorchdropWarning)
        try:
            os.chdir(job.directory)
            run(
                job.settings,
                job.slot.path(job.out),
                overwrite=True,  # an unfinished run's checkpoints, if --metric has changed
                reporter=_Progress(tell),
                whole=_corpus(job.shared, job.digest),
                save_model=job.save_model,
                pause=_SECONDS_BETWEEN_CHECKPOINTS,
            )
        except TorchdropError as ours:
            error, final = str(ours), isinstance(ours, DivergedError)
        except Exception as other:
            error = f"{type(other).__name__}: {' '.join(str(other).split())[:500]}"
    said = (str(w.message) for w in caught if issubclass(w.category, TorchdropWarning))
    return Ending(error, final, tuple(dict.fromkeys(said)))
