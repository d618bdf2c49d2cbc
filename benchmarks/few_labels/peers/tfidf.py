"""TF-IDF of words and characters, with a cross-validated linear SVM."""

from __future__ import annotations

from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.svm import LinearSVC

from benchmarks.few_labels.peers import Answer, Problem, tuning


def solve(problem: Problem) -> Answer:
    words = TfidfVectorizer(ngram_range=(1, 2), token_pattern=r"\w+|[^\w\s]", sublinear_tf=True)
    characters = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True)
    features = FeatureUnion([("words", words), ("characters", characters)])
    svm, penalty, options = tuning(LinearSVC(random_state=0, tol=0.01), problem.labels)
    search = GridSearchCV(
        Pipeline([("features", features), ("head", svm)]),
        {
            "features__transformer_weights": [{"words": weight} for weight in (0.5, 1, 2)],
            penalty: [0.03, 0.3, 3],
        },
        refit="score",
        **options,
    ).fit(problem.texts, problem.labels)
    weights, c = search.best_params_.values()
    chosen = f"words weighted {weights['words']:g}, C {c:g}"
    return Answer(search.predict(problem.questions), None, chosen)
