"""Prepares a fitted model to tell new kinds of row, and measures what refusing them costs."""

from __future__ import annotations

import random

import numpy as np

from torchdrop.linear_probe.solver import NO_FOLD
from torchdrop.report.fit.analysis import level
from torchdrop.report.fit.reading import Level
from torchdrop.scoring.novelty import Novelty
from torchdrop.study.fitting.candidate import Candidate
from torchdrop.study.fitting.refit import FinalModel
from torchdrop.training.row_files import pack_novelty

_MOST_ROWS = 5000
_THRESHOLDS = (1.0, 0.99, 0.95, 0.9, 0.8)


def measure_novelty(candidate: Candidate, final: FinalModel) -> tuple[bytes, list[Level]] | None:
    """Return the content of ``novelty.npz``, and the held-out rows that each threshold answers.

    The result is None for a model that has no frozen step.
    """
    problem, bench, trial = candidate.problem, candidate.bench, final.trial
    if (probe := candidate.probe_for(final.recipe)) is None:
        return None
    places = random.Random(0).sample(range(len(probe.rows)), len(probe.rows))
    scored = set(trial.rows)
    places = sorted(sorted(places, key=lambda place: probe.rows[place] not in scored)[:_MOST_ROWS])
    rows = np.array(probe.rows)[places]
    held = np.flatnonzero(np.array(probe.folds)[places] != NO_FOLD)
    head = None
    if problem.corpus.classes and not bench.task_model.labels_tokens:
        logits = probe.held_out.predictions[places][held]
        head = probe.head.weights[NO_FOLD].numpy(), probe.head.biases[NO_FOLD].numpy(), logits
    vectors = bench.row_vectors(rows.tolist()).numpy()
    novelty = Novelty.measure(vectors, np.array(problem.groups)[rows], held, head)

    decisions = problem.task.decisions(
        problem.corpus, problem.train.select(trial.rows), trial.answers
    )
    is_right = {row: right for row, (_, right) in zip(trial.rows, decisions, strict=False)}
    shares = zip(rows[held].tolist(), novelty.share_nearer(novelty.held_out), strict=True)
    judged = [(share, is_right.get(row)) for row, share in shares if row in scored]
    levels = [
        level(most, [right for share, right in judged if share <= most], len(judged))
        for most in _THRESHOLDS
    ]
    frozen = {name: tensor.numpy() for name, tensor in bench.changed_encoder().items()}
    return pack_novelty(novelty, frozen), levels
