"""The fields of a run's ``result.json``. Importing this loads no heavy library."""

from __future__ import annotations

from typing import Any, NotRequired, TypedDict

Scores = dict[str, float | None]
"""Each metric's value by its name, or None where it is undefined."""


class Columns(TypedDict):
    inputs: list[str]
    label: str


class OtherEval(TypedDict):
    path: str
    rows: int
    metrics: Scores


class RunResult(TypedDict):
    """What a finished run records. A task may add fields of its own, such as ``bleu_signature``."""

    method: str
    seed: int
    task: str
    modality: str
    columns: Columns
    rows: dict[str, int]
    train_digest: NotRequired[str]
    unlabelled: dict[str, int] | None
    labels: list[str] | None
    metric: str | None
    metrics: Scores | None
    test_metrics: Scores | None
    frozen_metrics: Scores | None
    other_evals: list[OtherEval]
    diagnostics: dict[str, Scores]
    strength: float | None
    steps: int
    kept_step: int
    seconds: float
    train_seconds: float
    device: str
    threads: int
    processes: int
    settings: dict[str, Any]
    versions: dict[str, str]
    format: NotRequired[int]
    files: NotRequired[list[str]]
    """The run folder adds this and ``format`` when it stores the result."""
