"""The work that ``fit`` gives to the runner's workers, up to the final model."""

from __future__ import annotations

import time
import warnings
from dataclasses import dataclass, replace
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

import torchdrop as td
from torchdrop.data.corpus import Corpus
from torchdrop.plugins import load_plugins
from torchdrop.scoring.answers import Answers
from torchdrop.settings import Settings
from torchdrop.study.fitting.held_out import FoldResult
from torchdrop.study.fitting.plan import ModelProfile
from torchdrop.study.runner.training_job import cached_corpus
from torchdrop.tasks import registry
from torchdrop.tasks.metrics import LOWER_IS_BETTER, score_answers
from torchdrop.training.inputs import divide
from torchdrop.training.reporter import Reporter

if TYPE_CHECKING:
    from torchdrop.training.session import Training

_TIMED_ROWS, _TIMED_UPDATES = 64, 5
# From a fitted head: this many epochs, but at least this many updates.
_EPOCHS_WITH_PROBE, _FEWEST_UPDATES_WITH_PROBE = 5, 150
_MOST_LENGTHENING = 10
"""How many times its usual epochs a model from scratch may be trained for."""


@dataclass(frozen=True)
class Data:
    """The user's files, as the flags read them, and their digest when ``fit`` began."""

    settings: Settings
    digest: str

    def read(self) -> Corpus:
        load_plugins(self.settings.plugin)
        return cached_corpus(self.settings, self.digest)

    def without_test(self, settings: Settings) -> Corpus:
        """Return a run's splits. The search never sees the test rows."""
        whole = self.read()
        return divide(replace(whole, splits={"train": whole.splits["train"]}), settings)


class UpdateTimer(Reporter):
    """Passes progress and scores on, and times the updates."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter, self._times, self.updates = reporter, list[float](), 0

    def progress(self, step: int, steps: int) -> None:
        self._times.append(time.monotonic())
        self.updates = step
        self._reporter.progress(step, steps)

    def evaluated(self, step: int, steps: int, scores: dict[str, float | None]) -> None:
        self._reporter.evaluated(step, steps, scores)

    @property
    def update_seconds(self) -> float:
        """The mean time of an update, leaving out the first, which warms up."""
        each = [later - earlier for earlier, later in pairwise(self._times)]
        return fmean(each[1:] or each or [0.0])


def prepare(settings: Settings, corpus: Corpus, reporter: Reporter) -> Training:
    """Load the model, fit its head if it has a probe, and apply the method."""
    from torchdrop.training.session import Training
    from torchdrop.training.setup import set_up

    return Training(set_up(settings, corpus, reporter), reporter)


@dataclass(frozen=True)
class ProfileJob:
    """Times a model on a few rows, and finds which of ``methods`` fit it."""

    data: Data
    settings: Settings
    methods: tuple[str, ...]

    def __call__(self, reporter: Reporter) -> ModelProfile:
        from torchdrop.training.session import Training
        from torchdrop.training.setup import set_up

        settings = replace(self.settings, holdout=0.0, unlabelled=None, strength=None)
        corpus = self.data.without_test(settings)
        downloads, started = _must_download(settings.model), time.monotonic()
        setup = set_up(replace(settings, head="random", probe_temperature=None), corpus, reporter)
        first_load_seconds = time.monotonic() - started
        no_probe = setup.task_model.probe_problem()
        if settings.head == "random" and no_probe is None:
            no_probe = "--head random was given."
        rows, updates = len(corpus.splits["train"]), setup.steps
        sample = corpus.divide(_TIMED_ROWS, 0, holdout=0).splits["train"]
        scored = sample.select(range(0, len(sample), 4 if setup.task_model.generates else 1))
        short = replace(settings, epochs=None, max_steps=_TIMED_UPDATES)
        if no_probe is None:  # fitting the head on all rows would take as long as the first step
            corpus = replace(corpus, splits={"train": sample})
        short = replace(short, head="random" if no_probe else "probe")
        started = time.monotonic()
        setup = set_up(short, replace(corpus, splits=corpus.splits | {"eval": scored}), reporter)
        load_seconds = time.monotonic() - started
        if no_probe is None:
            size = setup.batch_size * settings.accumulate
            usual = max(_FEWEST_UPDATES_WITH_PROBE, _EPOCHS_WITH_PROBE * rows / size)
            given = settings.max_steps or (settings.epochs or 0) * rows / size
            updates = max(1, round(given or usual))
        elif not (settings.max_steps or settings.epochs):
            fewest = setup.task_model.defaults.fewest_updates
            updates = max(updates, min(fewest, _MOST_LENGTHENING * updates))
        methods = [method for method in self.methods if _fits(setup.task_model.model, method)]

        timer = UpdateTimer(reporter)
        training = Training(setup, timer)
        training.train_quickly()
        started = time.monotonic()
        training.predict("eval")
        return ModelProfile(
            no_probe=no_probe,
            lr=float(setup.settings.lr or 0),
            updates=updates,
            methods=methods,
            load_seconds=load_seconds,
            update_seconds=timer.update_seconds,
            row_seconds=(time.monotonic() - started) / len(scored),
            probe_temperature=setup.task_model.defaults.probe_temperature,
            download_seconds=max(0.0, first_load_seconds - load_seconds) if downloads else 0.0,
        )


def _must_download(model: str) -> bool:
    from transformers.utils import cached_file

    if registry.built_in_task(model):
        return False
    try:
        cached_file(model, "config.json", local_files_only=True)
    except OSError:
        return True
    return False


def _fits(model: Any, method: str) -> bool:
    """Whether a method finds all of its sites in a model."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", td.TorchdropWarning)
        try:
            td.apply(model, method).remove()
        except (td.TorchdropError, td.TorchdropWarning):
            return False
    return True


@dataclass(frozen=True)
class FoldJob:
    """Trains a recipe without one fold, and scores it there. A frozen one is not trained.

    Attributes:
        seconds: The time in which to load and train. With None, it does all its updates.
        path: Where to save the weights, if they may be published.
    """

    data: Data
    settings: Settings
    frozen: bool
    seconds: float | None = None
    path: Path | None = None

    def __call__(self, reporter: Reporter) -> FoldResult:
        started, timer = time.monotonic(), UpdateTimer(reporter)
        training = prepare(self.settings, self.data.without_test(self.settings), timer)
        if not self.frozen:
            training.train_quickly(time_left(self.seconds, started))
        if self.path is not None:
            _save_weights(training, self.path)
        result = judge(training, "eval", training.predict("eval"))
        return replace(
            result,
            seconds=time.monotonic() - started,
            update_seconds=timer.update_seconds,
            updates=timer.updates,
        )


def judge(training: Training, split: str, prediction: Any) -> FoldResult:
    """Score held-out predictions for a split, at the temperature that suits them best."""
    import torch

    from torchdrop.scoring.calibration import calibration, fit_temperature, per_row_metrics

    setup = training.setup
    logits, labels, loss = np.empty(0), np.empty(0), None
    if setup.corpus.classes is not None:
        logits, labels = prediction.predictions, prediction.label_ids
        temperature = fit_temperature(logits, labels)
        prediction = SimpleNamespace(predictions=logits / temperature, label_ids=labels)
        if logits.shape != labels.shape:
            logits, labels = logits[labels != -100], labels[labels != -100]
        judged = per_row_metrics(torch.as_tensor(logits / temperature), torch.as_tensor(labels))
        loss = calibration(judged)["log_loss"]
    answers = setup.task_model.answers(prediction, setup.splits[split])
    answers["row"] = np.array(setup.corpus.splits[split].numbers)
    if loss is None:
        loss = _loss_without_classes(setup.corpus, str(setup.settings.metric), answers)
    return FoldResult(loss, 0.0, 0.0, answers, logits, labels)


def _loss_without_classes(corpus: Corpus, metric: str, answers: Answers) -> float:
    if "rmse" in [known.name for known in registry.task_of(corpus).metrics_for(corpus)]:
        return (score_answers("rmse", answers) or 0.0) ** 2
    score = score_answers(metric, answers) or 0.0
    return score if metric in LOWER_IS_BETTER else -score


@dataclass(frozen=True)
class ReferenceJob:
    """Scores the task's classical baseline on some folds. Returns its name and its answers."""

    data: Data
    folds: tuple[Settings, ...]

    def __call__(self, reporter: Reporter) -> tuple[str, list[Answers]] | None:
        task, found = registry.task_of(self.data.read()), []
        if task.reference_name is None:
            return None
        for settings in self.folds:
            corpus = self.data.without_test(settings)
            rows = np.array(corpus.splits["eval"].numbers)
            found.append(task.reference_answers(corpus) | {"row": rows})
        return task.reference_name, found


@dataclass(frozen=True)
class MemberJob:
    """Trains a recipe on all rows, and saves its weights to be averaged with other seeds'."""

    data: Data
    settings: Settings
    path: Path
    seconds: float | None
    """The time that it may take. With None, it does all its updates."""

    def __call__(self, reporter: Reporter) -> int:
        """Return the number of updates that it did."""
        started = time.monotonic()
        training = prepare(self.settings, self.data.without_test(self.settings), reporter)
        training.train_quickly(time_left(self.seconds, started))
        _save_weights(training, self.path)
        return training.score().steps


@dataclass(frozen=True)
class HeadJob:
    """Fits a probe, so that its worker has it cached when there is no time left to fit one."""

    data: Data
    settings: Settings

    def __call__(self, reporter: Reporter) -> None:
        prepare(self.settings, self.data.without_test(self.settings), reporter).handle.remove()


def _save_weights(training: Training, path: Path) -> None:
    from safetensors.torch import save_model

    partial = path.with_suffix(".partial")
    save_model(training.setup.task_model.model, str(partial))
    partial.replace(path)


def time_left(seconds: float | None, started: float) -> float | None:
    return None if seconds is None else seconds - (time.monotonic() - started)


def warm_up(reporter: Reporter) -> None:
    """A job that imports what training needs, for a worker that has nothing to do yet."""
    import_module("torchdrop.training.session")
