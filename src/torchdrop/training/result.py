"""What a finished training stores: ``result.json``, the answers, and the model with its card."""

from __future__ import annotations

import platform
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from torchdrop.data.corpus import Corpus
from torchdrop.scoring.answers import pack
from torchdrop.settings import Settings
from torchdrop.tasks.common.card import write_card
from torchdrop.training import distributed
from torchdrop.training.folder import RunFolder
from torchdrop.training.result_format import RunResult
from torchdrop.training.row_files import TRAINED_ROWS, pack_trained_rows
from torchdrop.training.session import TrainingResult
from torchdrop.training.setup import Setup

_LIBRARIES = ("torchdrop", "torch", "transformers", "accelerate", "datasets", "scikit-learn")


def result_of(
    setup: Setup, trained: TrainingResult, settings: Settings, whole: Corpus
) -> RunResult:
    """Return the content of ``result.json``, except its ``format`` and ``files``.

    ``settings`` says where the data is, and ``whole`` is all of it. How the model was trained is
    taken from ``setup``.
    """
    settings, corpus, scored = settings.with_training(setup.settings), setup.corpus, trained.splits
    splits, detailed = corpus.splits, scored.get("eval") or scored.get("test")
    result: RunResult = {
        "method": settings.method,
        "seed": settings.seed,
        "task": corpus.task,
        "modality": corpus.modality,
        "columns": {"inputs": corpus.input_columns, "label": corpus.label_column},
        "rows": {name: len(splits.get(name, ())) for name in ("train", "eval", "test")},
        "train_digest": whole.train_digest(),
        "unlabelled": _unlabelled_counts(corpus),
        "labels": corpus.classes,
        "metric": settings.metric,
        "metrics": scored["eval"].scores if "eval" in scored else None,
        "test_metrics": scored["test"].scores if "test" in scored else None,
        "frozen_metrics": trained.frozen_scores,
        "other_evals": [
            {"path": str(splits[name].path), "rows": len(splits[name]), "metrics": split.scores}
            for name, split in scored.items()
            if name not in ("eval", "test")
        ],
        "diagnostics": {name: s.diagnostics for name, s in scored.items() if s.diagnostics},
        "strength": trained.strength,
        "steps": trained.steps,
        "kept_step": trained.kept_step,
        "seconds": trained.seconds,
        "train_seconds": trained.train_seconds,
        "device": setup.device,
        "threads": torch.get_num_threads(),
        "processes": distributed.count(),
        "settings": {**settings.to_json(), "task": corpus.task},
        "versions": {"python": platform.python_version(), **{n: version(n) for n in _LIBRARIES}},
    }
    own_fields = setup.task_model.result_fields(detailed.answers) if detailed else {}
    return cast(RunResult, {**result, **own_fields})


def _unlabelled_counts(corpus: Corpus) -> dict[str, int] | None:
    if corpus.unlabelled is None:
        return None
    shared = {f"in_{name}": len(corpus.unlabelled_in(name)) for name in ("eval", "test")}
    return {"rows": len(corpus.unlabelled), **shared}


def packed_answers(setup: Setup, trained: TrainingResult) -> bytes:
    """Return the content of ``answers.npz``: the answers on eval and test, with row numbers."""
    return pack(
        {
            name: {**split.answers, "row": np.array(setup.corpus.splits[name].numbers)}
            for name, split in trained.splits.items()
            if name in ("eval", "test")
        }
    )


def publish(
    folder: RunFolder,
    setup: Setup,
    trained: TrainingResult,
    result: Mapping[str, Any],
    save_model: bool = True,
    extras: Mapping[str, bytes] | None = None,
) -> dict[str, Any]:
    """Fill a claimed folder with a finished run, and return ``result`` as it was stored.

    Saving may change the model's head, so it is the last use of the model.
    """

    def save(model: Path) -> None:
        setup.task_model.save(model)
        write_card(model, setup.task_model, dict(result))

    answers, saving = packed_answers(setup, trained), save if save_model else None
    if save_model:
        extras = {TRAINED_ROWS: pack_trained_rows(setup.corpus.splits["train"]), **(extras or {})}
    return folder.publish(dict(result), trained.history, saving, answers, extras)
