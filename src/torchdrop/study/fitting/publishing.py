"""The job that makes a model, calibrates and scores it, and writes the run folder."""

from __future__ import annotations

import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchdrop.data.corpus import Corpus
from torchdrop.data.examples import Examples
from torchdrop.scoring.answers import Answers
from torchdrop.settings import Settings
from torchdrop.study.fitting.analysis import analyse, score_interval
from torchdrop.study.fitting.candidates import FROZEN, FROZEN_DETAIL
from torchdrop.study.fitting.held_out import FoldResult
from torchdrop.study.fitting.jobs import Data, judge, prepare, time_left
from torchdrop.tasks.metrics import score_answers
from torchdrop.training.folder import RunFolder
from torchdrop.training.inputs import divide
from torchdrop.training.reporter import Reporter

if TYPE_CHECKING:
    from torchdrop.training.session import Scores, Training, TrainingResult
    from torchdrop.training.setup import Setup

# The first model is fitted on a sample of a large file, so that it is saved soon.
_FIRST_TEXTS, _FIRST_IMAGES, _FIRST_ROWS_A_CLASS = 800, 300, 5


def ladder_row(name: str, metric: str, answers: Answers | None, **fields: Any) -> dict[str, Any]:
    """Return one step of ``ladder`` in ``result.json``. Without answers, it was left out."""
    interval = None if answers is None else score_interval(metric, answers, 0)
    return {
        "name": name,
        "score": None if answers is None else score_answers(metric, answers),
        "interval": None if interval is None else list(interval),
        **{"seconds": 0.0, "loss": None, "kept": False} | fields,
    }


@dataclass(frozen=True)
class PublishJob:
    """Its result is the content of ``result.json``.

    Attributes:
        trains: Whether to train the model. Otherwise it is frozen, or the mean of ``members``.
        seconds: The time in which to load and train. With None, it does all its updates.
        held_out: The recipe's results in the search. Without them, a run on a fold is judged on
            that fold, and a frozen head by its own cross-validation.
        ladder: The steps so far. This model's is added to it, under the name ``step``.
        fields: The fields of ``fit`` in the result that the search knows.
        step_began: The value of ``fields["seconds"]`` when this step began.
    """

    data: Data
    settings: Settings
    out: Path
    step: str
    detail: str
    fields: dict[str, Any]
    trains: bool = False
    seconds: float | None = None
    members: tuple[Path, ...] = ()
    held_out: FoldResult | None = None
    ladder: tuple[dict[str, Any], ...] = ()
    step_began: float = 0.0

    def __call__(self, reporter: Reporter) -> dict[str, Any]:
        from torchdrop.training.result import publish, result_of

        started, metric = time.monotonic(), str(self.settings.metric)
        setup, trained, temperature = self._make_model(reporter)
        scored_on = "test" if "test" in trained.splits else "eval"
        examples, scored = setup.corpus.splits[scored_on], trained.splits[scored_on]
        seconds = self.fields["seconds"] + time.monotonic() - started
        detail = self.detail
        if self.trains and trained.steps < setup.steps:
            detail += f"; time ran out after {trained.steps} of them"
        row = ladder_row(self.step, metric, scored.answers, kept=True, detail=detail)
        row["seconds"] = round(seconds - self.step_began, 1)

        result = result_of(setup, trained)
        result["ladder"] = [*self.ladder, row]
        result["fit"] = self.fields | {
            "seconds": round(seconds, 1),
            "score": row["score"],
            "interval": row["interval"],
            "scored_on": "test" if scored_on == "test" else "held-out",
            "scored_rows": len(examples),
            "optimistic": scored_on != "test" and self.fields["trials"] > 0,
            "held_out_rows": self.fields.get("held_out_rows") or len(setup.corpus.splits["eval"]),
            "temperature": temperature,
            "calibration_error": (scored.diagnostics or {}).get("calibration_error"),
            "analysis": analyse(setup.corpus, examples, scored.answers),
        }
        folder = RunFolder(self.out, overwrite=True)
        with folder.claim():
            return publish(folder, setup, trained, result)

    def _make_model(self, reporter: Reporter) -> tuple[Setup, TrainingResult, float | None]:
        """Train, calibrate and score. The held-out rows and their answers stand in for ``eval``."""
        from torchdrop.training.session import SplitResult

        started, whole = time.monotonic(), self.data.read()
        if self.fields["finished"]:
            corpus = divide(whole, self.settings)
        else:  # scoring an early model on the test rows would cost time, and tempt choices
            corpus = self.data.without_test(self.settings)
        training = prepare(self.settings, corpus, reporter)
        setup = training.setup
        if self.trains:
            training.train_quickly(time_left(self.seconds, started))
        elif self.members:
            _load_mean(setup.task_model.model, self.members)
        held_out = self.held_out or _own_held_out(training)
        temperature, diagnostics = _calibrate(training, held_out)
        unscored = {name: split for name, split in setup.splits.items() if name != "eval"}
        training.setup = replace(setup, splits=unscored)
        trained = training.score()
        if self.members:
            trained = replace(trained, steps=setup.steps, kept_step=setup.steps)
        answers = held_out.answers
        trained.splits["eval"] = SplitResult(training.scores_of(answers), answers, diagnostics)
        splits = corpus.splits | {"eval": _rows(whole.splits["train"], answers)}
        return replace(setup, corpus=replace(corpus, splits=splits)), trained, temperature


def first_model_job(
    data: Data, settings: Settings, corpus: Corpus, out: Path, fields: dict[str, Any]
) -> PublishJob:
    """Return the job that saves a frozen model. It fails at once if the model can have no probe."""
    frozen = replace(
        settings, method="default", head="probe", holdout=0.0, strength=None, unlabelled=None
    )
    train, detail = corpus.splits["train"], FROZEN_DETAIL
    most = _FIRST_TEXTS if train.hashes is None else _FIRST_IMAGES
    if len(train) > (most := max(most, _FIRST_ROWS_A_CLASS * len(corpus.classes or ()))):
        frozen, detail = replace(frozen, limit=most), f"{detail}, of {most:,} rows"
    fields = fields | {"finished": False, "reference": None, "trials": 0}
    return PublishJob(data, frozen, out, FROZEN, detail, fields)


def _load_mean(model: Any, files: tuple[Path, ...]) -> None:
    """Give a model the mean of some saved weights, which came from one start."""
    from safetensors.torch import load_file

    total = load_file(files[0])
    for file in files[1:]:
        for name, tensor in load_file(file).items():
            if tensor.is_floating_point():
                total[name] += tensor
    mean = {k: v / len(files) if v.is_floating_point() else v for k, v in total.items()}
    model.load_state_dict(mean, strict=False)  # a file holds tied weights once


def _own_held_out(training: Training) -> FoldResult:
    if "eval" in training.setup.splits:
        return judge(training, "eval", training.predict("eval"))
    assert training.setup.probe
    return judge(training, "train", training.setup.probe.held_out)


def _calibrate(training: Training, held_out: FoldResult) -> tuple[float | None, Scores | None]:
    """Scale the model's logits. Return the temperature, and the held-out diagnostics."""
    import torch

    from torchdrop.scoring.calibration import calibration, fit_temperature, per_row_metrics

    if not len(held_out.labels):
        return None, None
    temperature = fit_temperature(held_out.logits, held_out.labels)
    training.setup.task_model.apply_temperature(temperature)
    scaled, labels = (
        torch.as_tensor(held_out.logits / temperature),
        torch.as_tensor(held_out.labels),
    )
    return temperature, calibration(per_row_metrics(scaled, labels)) | {"shift": None}


def _rows(train: Examples, answers: Answers) -> Examples:
    position = {number: i for i, number in enumerate(train.numbers)}
    return train.select([position[number] for number in answers["row"]])
