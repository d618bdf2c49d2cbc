"""Runs a model over the rows of a split, and scores what it returns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate.utils import send_to_device

from torchdrop.data.corpus import Corpus
from torchdrop.engine.patching.randomness import forked
from torchdrop.errors import DivergedError
from torchdrop.scoring.answers import Answers
from torchdrop.scoring.calibration import calibration, per_row_metrics
from torchdrop.tasks import registry
from torchdrop.tasks.model import EncodedSplit, Outputs
from torchdrop.training import distributed
from torchdrop.training.batches import load_batches
from torchdrop.training.gap_metrics import GapMetrics
from torchdrop.training.result_format import Scores
from torchdrop.training.setup import Setup

_CALIBRATION_SENTENCES = 256


@dataclass(frozen=True)
class SplitResult:
    """How the trained model did on one split."""

    scores: Scores
    answers: Answers
    """In the order of the split."""
    diagnostics: Scores | None
    """A run measures these on ``eval`` and ``test`` alone."""


class _BatchOutputs(NamedTuple):
    rows: list[int]
    predictions: Any
    labels: Any
    loss: float
    is_finite: bool


def predict(
    setup: Setup, split: EncodedSplit, is_late: Callable[[], bool] = bool
) -> Outputs | None:
    """Return the outputs that the saved model will give: in full precision, with beam search.

    They are in the split's order. The model is left in eval mode, and the global generators as
    they were. The result is None if ``is_late`` turns true before the last batch.

    Raises:
        DivergedError: If the outputs are NaN or infinite.
    """
    found = evaluate(setup, split, setup.steps, is_final=True, is_late=is_late)
    return found and found[0]


@torch.no_grad()
def evaluate(
    setup: Setup, split: EncodedSplit, step: int, is_final: bool, is_late: Callable[[], bool] = bool
) -> tuple[Outputs, float] | None:
    """Return the outputs and the mean loss after ``step``. Processes share the rows out."""
    task_model, model, size = setup.task_model, setup.task_model.model, setup.eval_batch_size
    order = list(range(len(split.rows)))
    if split.lengths:
        order.sort(key=split.lengths.__getitem__)
    own = [order[start : start + size] for start in range(0, len(order), size)]
    own = own[distributed.rank() :: distributed.count()]
    distributed.copy_buffers_from_writer(model.eval())
    parts = []
    with setup.kernels(), forked(model):
        batches = load_batches(split.rows, own, task_model.collate, setup.settings.workers)
        for rows, batch in zip(own, batches, strict=True):
            if is_late():
                return None
            labels, batch = batch["labels"].numpy(), send_to_device(batch, model.device)
            output = model(**batch)
            values, is_finite = output.logits.float(), bool(output.logits.isfinite().all())
            if task_model.generates and is_finite:
                values = task_model.generate(batch, is_final)
            loss = float(output.loss)
            parts.append(_BatchOutputs(rows, values.cpu().numpy(), labels, loss, is_finite))
    places, predictions, labels, losses, are_finite = zip(*distributed.gather(parts), strict=True)
    if not all(are_finite):
        raise DivergedError("The model's outputs turned", step)
    outputs = Outputs(joined(places, predictions), joined(places, labels))
    return outputs, float(np.average(losses, weights=list(map(len, places))))


def joined(places: Sequence[list[int]], arrays: Sequence[Any]) -> Any:
    """Put each batch's rows into their places in one array, padded with -100."""
    widths = map(max, zip(*(array.shape[1:] for array in arrays), strict=True))
    whole: Any = np.full((sum(map(len, places)), *widths), -100, arrays[0].dtype)
    for rows, array in zip(places, arrays, strict=True):
        whole[rows, *map(slice, array.shape[1:])] = array
    return whole


def answers_on(setup: Setup, name: str) -> Answers:
    """Return the model's answer to each row of the split of that name."""
    outputs = predict(setup, setup.splits[name])
    assert outputs is not None
    return setup.task_model.answers(outputs, setup.splits[name])


def scores_of(corpus: Corpus, answers: Answers) -> Scores:
    """Return each of the task's metrics on these answers."""
    metrics = registry.task_of(corpus).metrics_for(corpus)
    return {metric.name: metric.score(answers) for metric in metrics}


def split_result(setup: Setup, split: EncodedSplit, outputs: Outputs) -> SplitResult:
    """Score a split's outputs. ``shift`` is left as None, since it needs a method applied."""
    task_model, answers = setup.task_model, setup.task_model.answers(outputs, split)
    found: Scores = {"log_loss": None, "calibration_error": None}
    if task_model.generates:  # the outputs are tokens, and no logits
        size = setup.eval_batch_size
        found = GapMetrics(task_model, split, size, _CALIBRATION_SENTENCES).calibration()
    elif setup.corpus.classes is not None:
        found = calibration(per_row_metrics(*map(torch.as_tensor, outputs)))
    return SplitResult(scores_of(setup.corpus, answers), answers, found | {"shift": None})
