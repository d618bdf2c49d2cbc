"""The score of a linear head on the frozen model, which a comparison shows as a reference."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from torchdrop.data.corpus import Corpus
from torchdrop.errors import TorchdropError
from torchdrop.scoring.answers import pool
from torchdrop.settings import Settings
from torchdrop.study.comparison.preflight import Preflight
from torchdrop.training.evaluation import answers_on, scores_of
from torchdrop.training.inputs import divide
from torchdrop.training.reporter import Reporter
from torchdrop.training.result_format import Scores
from torchdrop.training.setup import set_up

_MOST_SECONDS = 20


def frozen_scores(preflight: Preflight, whole: Corpus, runs: list[Settings]) -> Scores | None:
    """Return a probe's scores on the rows that the arms are judged on.

    ``runs`` holds the settings of one seed: one, or one for each fold. The result is None where
    the model can have no probe, and where none was asked for and fitting it would be slow.
    """
    first = preflight.training
    if first.task_model.probe_problem() is not None:
        return None
    name = "test" if "test" in whole.splits else "eval"
    rows = len(runs) * sum(len(first.splits[split].rows) for split in ("train", name))
    if first.probe is None and rows * preflight.seconds_to_score_a_row() > _MOST_SECONDS:
        return None
    answers: list[dict[str, Any]] = []
    for given in runs:
        settings = replace(given, method="default", head="probe", unlabelled=None)
        corpus = divide(whole, settings)
        try:
            setup = set_up(settings, corpus, Reporter())
        except TorchdropError:  # such as too few rows for a probe. The arms do not depend on this
            return None
        answers.append({**answers_on(setup, name), "row": np.array(corpus.splits[name].numbers)})
    return scores_of(corpus, pool(answers))
