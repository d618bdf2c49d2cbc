"""The job that does one training run, and the worker's cache of the data."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchdrop.data.corpus import Corpus
from torchdrop.errors import TorchdropError
from torchdrop.settings import Settings
from torchdrop.training.inputs import read
from torchdrop.training.reporter import Reporter
from torchdrop.training.run import run

# Short runs are quicker to repeat than to checkpoint.
_SECONDS_BETWEEN_CHECKPOINTS = 120
_last_corpus: dict[tuple[Any, ...], Corpus] = {}


@dataclass(frozen=True)
class TrainingJob:
    """A run of ``settings`` in ``folder``. Its result is what ``result.json`` holds.

    It resumes an unfinished run of the same settings, and replaces any other run in the folder.
    """

    settings: Settings
    folder: Path
    data_digest: str
    """``Corpus.digest()`` of the undivided data, as the caller read it."""
    save_model: bool = True

    def __call__(self, reporter: Reporter) -> dict[str, Any]:
        return run(
            self.settings,
            self.folder,
            overwrite=True,
            reporter=_ProgressOnly(reporter),
            whole=cached_corpus(self.settings, self.data_digest),
            save_model=self.save_model,
            pause=_SECONDS_BETWEEN_CHECKPOINTS,
        )


@dataclass
class _ProgressOnly(Reporter):
    """Drops a run's notes. The caller has shown them once, when it checked the data."""

    reporter: Reporter

    def progress(self, step: int, steps: int) -> None:
        self.reporter.progress(step, steps)


def cached_corpus(settings: Settings, digest: str) -> Corpus:
    """Return the undivided data of ``settings``. A worker keeps the last that it read.

    Raises:
        TorchdropError: If the files no longer have that digest.
    """
    key = (digest, settings.train, settings.evals, settings.test)
    if key not in _last_corpus:
        _last_corpus.clear()
        corpus = read(settings)
        if corpus.digest() != digest:
            raise TorchdropError("The data has changed since the command began. Put it back.")
        _last_corpus[key] = corpus
    return _last_corpus[key]
