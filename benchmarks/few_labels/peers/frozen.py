"""sentence-transformers' frozen embeddings, with a cross-validated logistic regression."""

from __future__ import annotations

from typing import Any

import numpy as np
from sentence_transformers import SentenceTransformer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, make_scorer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import Normalizer, StandardScaler

from benchmarks.few_labels.peers import Answer, Problem, tuning


def solve(problem: Problem) -> Answer:
    features = SentenceTransformer(problem.model).encode(problem.texts + problem.questions)
    train, questions = np.split(features, [len(problem.texts)])
    head, chosen = tune_head(train, problem.labels)
    return Answer.from_head(head, questions, chosen)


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

    head, penalty, options = tuning(LogisticRegression(max_iter=500), labels)
    if labels.ndim == 1:
        # A fold may lack a rare class.
        loss = {"greater_is_better": False, "response_method": "predict_proba"}
        options["scoring"]["tie"] = make_scorer(log_loss, labels=np.unique(labels), **loss)

    def best(scores: dict[str, Any]) -> int:
        score = scores["mean_test_score"].round(6)
        return int(np.lexsort((scores.get("mean_test_tie", score), score))[-1])

    search = GridSearchCV(
        Pipeline([("scale", "passthrough"), ("head", head)]),
        [{"scale": [scalings[n][0]], penalty: [c / scalings[n][1]]} for n, c in candidates],
        refit=best,
        **options,
    ).fit(features, labels)
    name, c = candidates[search.best_index_]
    return search.best_estimator_, f"{name}, C {c:g}"
