"""Accuracy against inference time for ``td.prune``, after training with and without LayerDrop."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import torchdrop as td
from benchmarks.few_labels.sets import read_csv
from scripts.evidence.designs import FILES
from scripts.evidence.running import add, read, runs_file, trained
from torchdrop.study.comparison.statistics import pseudo_values

FLAGS = (
    f"--model sentence-transformers/all-MiniLM-L6-v2 --train {FILES}/more.csv",
    "--holdout 0 --max-steps 150 --lr 2e-4 --precision fp32",
)
METHODS, KEEPS = ("default", "layerdrop:p=0.5"), (1, 0.67, 0.5, 0.33)
SEEDS, _BATCH = 3, 64


def label(method: str, keep: float) -> str:
    return f"{method}, keep={keep:g}"


LABELS = [label(method, keep) for method in METHODS for keep in KEEPS]


@torch.no_grad()
def _score(model: Any, tokenizer: Any) -> dict[str, Any]:
    rows = sorted(read_csv(Path(FILES, "test.csv")), key=lambda row: len(row[0]))
    texts = [text for text, _ in rows]
    batches = [
        tokenizer(texts[start : start + _BATCH], padding=True, return_tensors="pt")
        for start in range(0, len(rows), _BATCH)
    ]
    started = time.process_time()
    predicted = torch.cat([model(**batch).logits.argmax(-1) for batch in batches])
    seconds = time.process_time() - started
    right = predicted.numpy() == np.array([model.config.label2id[name] for _, name in rows])
    return {
        "metric": "accuracy",
        "rows": len(rows),
        "score": float(right.mean()),
        "seconds": seconds,
        "row_scores": pseudo_values(lambda kept: right[kept].mean(), len(rows)).tolist(),
    }


def run(seed: int) -> None:
    file = runs_file("prune", seed)
    for method in METHODS:
        if label(method, KEEPS[-1]) in read(file):
            continue
        with trained(*FLAGS, f"--method {method}", seed=seed) as (out, _):
            model = AutoModelForSequenceClassification.from_pretrained(out / "model")
            tokenizer = AutoTokenizer.from_pretrained(out / "model")
            for keep in KEEPS:
                add(file, label(method, keep), _score(td.prune(model, keep), tokenizer))
