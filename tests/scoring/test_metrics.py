import numpy as np
import pytest
from scipy import stats
from sklearn import metrics

from torchdrop.scoring.metrics import class_table, score

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize(("rows", "classes"), [(1, 2), (3, 2), (50, 2), (8, 20), (200, 5)])
@pytest.mark.parametrize("seed", range(3))
def test_class_metrics_equal_scikit_learns(rows, classes, seed):
    predicted, truth = np.random.default_rng(seed).integers(classes, size=(2, rows))
    expected = {
        "accuracy": metrics.accuracy_score(truth, predicted),
        "f1_macro": metrics.f1_score(truth, predicted, average="macro", zero_division=0),
        "matthews": metrics.matthews_corrcoef(truth, predicted),
    }
    if classes == 2:
        expected["f1"] = metrics.f1_score(truth, predicted, zero_division=0)
    assert {name: score(name, predicted, truth) for name in expected} == pytest.approx(expected)
    table = class_table(predicted, truth, list(range(classes)))
    columns = [[row[key] for row in table] for key in ("precision", "recall", "f1", "rows")]
    assert np.allclose(
        columns,
        metrics.precision_recall_fscore_support(
            truth, predicted, labels=range(classes), zero_division=0
        ),
    )


def test_metrics_of_several_labels_equal_scikit_learns_without_the_absent_class():
    predicted, truth = np.random.default_rng(0).random((2, 40, 4)) < [0.5, 0.2, 0.05, 0]
    assert score("accuracy", predicted, truth) == metrics.accuracy_score(truth, predicted)
    for mean in ("macro", "micro"):
        expected = metrics.f1_score(truth[:, :3], predicted[:, :3], average=mean, zero_division=0)
        assert score(f"f1_{mean}", predicted, truth) == pytest.approx(expected)


def test_metrics_of_numbers_equal_the_libraries_also_with_ties():
    predicted, truth = np.random.default_rng(0).normal(size=(2, 60)).round(1)
    expected = {
        "pearson": stats.pearsonr(predicted, truth).statistic,
        "spearman": stats.spearmanr(predicted, truth).statistic,
        "rmse": metrics.root_mean_squared_error(truth, predicted),
        "mae": metrics.mean_absolute_error(truth, predicted),
    }
    assert {name: score(name, predicted, truth) for name in expected} == pytest.approx(expected)
    assert score("pearson", 0 * predicted, truth) is None
