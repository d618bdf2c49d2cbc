"""Frozen, mean-pooled embeddings with a cross-validated logistic regression."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, StratifiedKFold
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import Normalizer, StandardScaler
from transformers import AutoModel, AutoTokenizer

from benchmarks.few_labels.peers import Answer, Problem

_BATCH = 32


def solve(problem: Problem) -> Answer:
    features = embed(problem.model, problem.texts + problem.questions)
    train, questions = np.split(features, [len(problem.texts)])
    head, chosen = tune_head(train, problem.labels)
    return Answer.from_probabilities(head.predict_proba(questions), chosen)


@torch.no_grad()
def embed(name: str, texts: list[str]) -> Any:
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name).eval()
    order, means = np.argsort([len(text) for text in texts]), []
    for start in range(0, len(texts), _BATCH):
        rows = [texts[i] for i in order[start : start + _BATCH]]
        batch = tokenizer(rows, padding=True, truncation=True, return_tensors="pt")
        mask = batch["attention_mask"][..., None]
        means.append((model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1))
    return torch.cat(means).numpy()[np.argsort(order)]


def tune_head(features: Any, labels: Any) -> tuple[Pipeline, str]:
    """Return the fitted scaling and regression with the best accuracy, or on a tie, log loss."""
    # Each scaling comes with its rows' squared length, by which C is divided.
    scalings = {
        "raw": ("passthrough", float(np.square(features).sum(1).mean())),
        "standardised": (StandardScaler(), features.shape[1]),
        "unit length": (Normalizer(), 1),
        "centred, unit length": (make_pipeline(StandardScaler(with_std=False), Normalizer()), 1),
    }
    candidates = [(name, c) for name in scalings for c in (0.3, 1, 3, 10, 30, 100, 1000)]

    def best(scores: dict[str, Any]) -> int:
        accuracy = scores["mean_test_accuracy"].round(6)
        return int(np.lexsort((scores["mean_test_neg_log_loss"], accuracy))[-1])

    search = GridSearchCV(
        Pipeline([("scale", "passthrough"), ("head", LogisticRegression(max_iter=500))]),
        [{"scale": [scalings[n][0]], "head__C": [c / scalings[n][1]]} for n, c in candidates],
        scoring=["accuracy", "neg_log_loss"],
        cv=StratifiedKFold(5, shuffle=True, random_state=0),
        refit=best,
    ).fit(features, labels)
    name, c = candidates[search.best_index_]
    return search.best_estimator_, f"{name}, C {c:g}"
