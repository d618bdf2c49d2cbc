"""The layout of the fields that ``fit`` adds to a run's ``result.json``."""

from __future__ import annotations

from typing import Any, Literal, NotRequired, TypedDict

from torchdrop.report.reading import ClassScores

RECOMMENDED_NOVELTY = 0.95


class LadderStep(TypedDict):
    """One entry of ``ladder``."""

    name: str
    score: float | None
    """On the held-out rows, except that the final model's is on ``--test`` if there is one."""
    interval: list[float] | None
    seconds: float
    loss: float | None
    """The held-out loss that steps are chosen by."""
    kept: bool
    detail: str
    """What the step was, or why it was left out."""


class EncoderScore(TypedDict):
    """The cross-validation of a linear head on one frozen encoder."""

    model: str
    read_as: str | None
    """How it read several columns."""
    score: float | None
    interval: list[float] | None
    loss: float
    rows: int
    seconds: float


class Reference(TypedDict):
    """A classical baseline, scored on the ladder's rows."""

    name: str
    score: float | None


class Mistake(TypedDict):
    """A stored ``RowOutcome`` that is wrong."""

    row: int
    input: str
    truth: str | float | None
    predicted: str | float | None
    confidence: float | None
    error: float | None


class Level(TypedDict):
    """The answers that a threshold on confidence, or on novelty, lets through."""

    threshold: float
    answered: int
    share: float
    accuracy: float | None
    """None where answers are not simply right or wrong."""
    interval: list[float] | None


class CurvePoint(TypedDict):
    """The frozen model's held-out score after learning from so many rows."""

    rows: int
    score: float | None
    interval: list[float] | None


class Matrix(TypedDict):
    """How often each true class, a line of ``counts``, got each answer."""

    labels: list[str]
    counts: list[list[int]]


class Analysis(TypedDict):
    """Where the model errs on the scored rows. A list that does not apply to the task is empty."""

    path: str
    """The file that row numbers refer to."""
    classes: list[ClassScores]
    """The lowest F1 comes first."""
    counted: str
    """What each class's ``rows`` counts: rows or entities."""
    confusions: list[dict[str, Any]]
    """``truth``, ``predicted`` and ``count``, with the commonest first."""
    matrix: NotRequired[Matrix]
    """Where each row has one of a few classes."""
    mistakes: list[Mistake]
    """The most confident comes first."""
    worst: list[Mistake]
    """The largest errors, for numbers and translations."""
    coverage: list[Level]
    """The first has a threshold of 0."""


class Fit(TypedDict):
    """The field ``fit``."""

    finished: bool
    budget: float
    seconds: float
    model_reason: str | None
    """Why the model was chosen, or None if the user named it."""
    score: float | None
    interval: list[float] | None
    scored_on: Literal["test", "held-out"]
    scored_rows: int
    optimistic: bool
    held_out_rows: int
    held_out_step: NotRequired[str]
    """The step that ``held_out_score`` is of: the final model's, if there was time for that."""
    held_out_score: NotRequired[float | None]
    """What ``score`` would be without test rows."""
    held_out_interval: NotRequired[list[float] | None]
    encoders: NotRequired[list[EncoderScore]]
    reference: Reference | None
    temperature: float | None
    threshold: NotRequired[float | None]
    """With several labels a row, the probability above which one is given."""
    novelty: NotRequired[list[Level]]
    """On the held-out rows. The first lets every row through."""
    learning_curve: NotRequired[list[CurvePoint]]
    calibration_error: float | None
    trials: int
    notes: list[str]
    analysis: Analysis
    arguments: NotRequired[list[str]]
    """What followed ``torchdrop fit``, without ``--budget`` and ``--out``."""


class Scores(TypedDict):
    """A saved model's scores on some rows."""

    rows: int
    score: float | None
    interval: list[float] | None
    metrics: dict[str, float | None]


class Evaluation(Scores):
    """The content of ``evaluation.json``. Its own scores are on rows new to the model."""

    metric: str
    run: str
    data: str
    task: str
    modality: str
    labels: list[str] | None
    trained_on: Scores | None
    """The rows that the model was trained on, or None if those are not known."""
    calibration_error: float | None
    analysis: Analysis | None
    notes: list[str]
