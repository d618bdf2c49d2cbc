import math

import numpy as np
import pytest

from torchdrop.errors import TorchdropError
from torchdrop.scoring.metrics import BINARY_METRICS, NUMBER_METRICS
from torchdrop.tasks.metrics import choose_metric
from torchdrop.tasks.registry import load_corpus


def score_all(metrics, predicted, truth):
    return {m.name: m.score({"predicted": predicted, "truth": truth}) for m in metrics}


def corpus_of(tmp_path, labels):
    path = tmp_path / "data.csv"
    path.write_text("text,label\n" + "".join(f"row,{label}\n" for label in labels))
    return load_corpus(path, path)


@pytest.mark.parametrize(
    ("labels", "metric"), [("aab", "accuracy"), ("aaaab", "f1_macro"), ([0.5, 1.5], "pearson")]
)
def test_the_default_metric_suits_the_labels(tmp_path, labels, metric):
    assert choose_metric(corpus_of(tmp_path, labels), None) == metric


def test_binary_f1_is_refused_for_three_classes(tmp_path):
    with pytest.raises(TorchdropError, match="accuracy, f1_macro, matthews"):
        choose_metric(corpus_of(tmp_path, "abc"), "f1")


def test_class_metrics_match_their_definitions():
    scores = score_all(BINARY_METRICS, [1, 1, 0, 0], [1, 0, 0, 0])
    expected = {"accuracy": 3 / 4, "f1": 2 / 3, "f1_macro": (2 / 3 + 4 / 5) / 2}
    assert scores == pytest.approx({**expected, "matthews": 2 / math.sqrt(12)})


def test_a_constant_prediction_has_errors_but_no_correlation():
    scores = score_all(NUMBER_METRICS, np.array([1.0, 1.0]), np.array([0.0, 4.0]))
    assert scores == {"pearson": None, "spearman": None, "rmse": math.sqrt(5), "mae": 2}
