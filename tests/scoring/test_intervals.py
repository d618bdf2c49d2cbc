from functools import partial

import numpy as np
import pytest
from scipy.stats import binomtest

from torchdrop.scoring.intervals import score_interval, wilson
from torchdrop.tasks.metrics import find_metric


def classes(rng, scale, sizes, recalls):
    """Rows of each class in a fixed number. A wrong answer is any other class."""
    truth = np.repeat(np.arange(len(sizes)), np.array(sizes) * scale)
    is_right = rng.random(len(truth)) < np.broadcast_to(recalls, len(sizes))[truth]
    other = (truth + rng.integers(1, len(sizes), len(truth))) % len(sizes)
    return {"predicted": np.where(is_right, truth, other), "truth": truth}


def tags(rng, scale):
    truth = rng.random((120 * scale, 8)) < np.geomspace(0.5, 0.03, 8)
    is_hard = rng.random((len(truth), 1)) < 0.3
    return {"predicted": truth ^ (is_hard & (rng.random(truth.shape) < 0.25)), "truth": truth}


def numbers(rng, scale):
    truth = rng.normal(size=60 * scale)
    return {"predicted": truth + rng.laplace(0, 0.4, len(truth)), "truth": truth}


def entities(rng, scale):
    true = rng.poisson(0.7, (60 * scale, 2))
    right = rng.binomial(true, rng.beta(2, 1, (len(true), 1)))
    predicted = right + rng.poisson(0.1, true.shape)
    return {"right_entities": right, "predicted_entities": predicted, "true_entities": true}


def ngrams(rng, scale):
    """sacreBLEU's counts: the two lengths, then the right and all n-grams of each order."""
    lengths = rng.integers(5, 30, (30 * scale, 1))
    total = lengths - np.arange(4)
    right = rng.binomial(total, rng.beta(5, 3, lengths.shape) ** np.arange(1, 5))
    return {
        "bleu": np.hstack([lengths, lengths + rng.integers(-2, 4, lengths.shape), right, total])
    }


EVEN = partial(classes, sizes=[30] * 4, recalls=0.8)
RARE = partial(classes, sizes=[198, 2], recalls=[0.995, 0.4])
UNEVEN = partial(classes, sizes=[180, 20], recalls=[0.97, 0.7])
LONG_TAIL = partial(classes, sizes=[100, 30, 8, 3, 2], recalls=[0.98, 0.8, 0.6, 0.3, 0.3])
NEARLY_PERFECT = partial(classes, sizes=[20] * 3, recalls=0.98)
ONE_EACH = partial(classes, sizes=[1] * 300, recalls=0.7)
FEW_EACH = partial(classes, sizes=[1, 2, 3, 4, 5] * 60, recalls=np.linspace(0.4, 1, 300))
CASES = [
    *(("accuracy", draw) for draw in (EVEN, NEARLY_PERFECT)),
    *(("f1_macro", draw) for draw in (EVEN, RARE, UNEVEN, LONG_TAIL, NEARLY_PERFECT, tags)),
    *(("f1_macro", draw) for draw in (ONE_EACH, FEW_EACH)),
    *(("f1", draw) for draw in (RARE, UNEVEN, entities)),
    *(("matthews", draw) for draw in (RARE, UNEVEN, EVEN, NEARLY_PERFECT)),
    ("f1_micro", tags),
    *((name, numbers) for name in ("pearson", "spearman", "rmse", "mae")),
    ("bleu", ngrams),
]


def interval(name, answers, groups=None):
    return score_interval(find_metric(name, answers), answers, groups)


def coverage(name, draw, copied, trials):
    """Return the share of intervals that hold the score on very many rows, and their width."""
    rng = np.random.default_rng(0)
    many = draw(rng, 500)
    metric = find_metric(name, many)
    true, scores, ends = metric.score(many), [], []
    for _ in range(trials):
        answers = draw(rng, 1)
        size = len(answers[metric.arrays[0]])
        rows = np.repeat(np.arange(size), rng.choice([1, 1, 2, 6], size) if copied else 1)
        answers = {key: array[rows] for key, array in answers.items()}
        scores.append(metric.score(answers))
        ends.append(score_interval(metric, answers, rows))
    low, high = np.transpose(ends)
    needed = 2 * 1.96 * np.sqrt(np.mean(np.square(np.array(scores) - true)))
    return np.mean((low <= true) & (true <= high)), np.mean(high - low) / needed


@pytest.mark.parametrize(("name", "draw"), CASES)
@pytest.mark.parametrize("copied", [False, True])
def test_intervals_cover_at_their_rate_and_are_not_needlessly_wide(name, draw, copied):
    covered, width = coverage(name, draw, copied, trials=100)
    assert covered >= 0.89  # 95% of 100 trials gives less than this once in 200 times
    assert width < 2


@pytest.mark.parametrize(("right", "rows"), [(0, 5), (3, 7), (200, 200)])
def test_wilsons_interval_equals_scipys(right, rows):
    expected = binomtest(right, rows).proportion_ci(method="wilson")
    assert wilson(right, rows) == pytest.approx(tuple(expected))


@pytest.mark.parametrize("rare", [1, 2, 10])
@pytest.mark.parametrize("name", ["f1_macro", "f1", "matthews"])
def test_a_class_that_is_never_predicted_keeps_the_interval_below_perfect(name, rare):
    answers = {"predicted": np.zeros(200, int), "truth": (np.arange(200) < rare).astype(int)}
    low, high = interval(name, answers)
    assert low <= find_metric(name, answers).score(answers) < high < 0.95


@pytest.mark.parametrize("name", ["accuracy", "f1_macro", "matthews"])
@pytest.mark.parametrize("count", [2, 3, 60])
def test_a_perfect_score_on_few_rows_is_not_certain(name, count):
    truth = np.arange(60) % count
    low, high = interval(name, {"predicted": truth, "truth": truth})
    assert 0.75 < low < 0.97
    assert high == pytest.approx(1)


@pytest.mark.parametrize(
    ("name", "draw"), [("accuracy", EVEN), ("f1_macro", RARE), ("mae", numbers)]
)
def test_repeating_every_row_leaves_the_interval_as_it_was(name, draw):
    answers = draw(np.random.default_rng(0), 1)
    rows = np.tile(np.arange(len(answers["truth"])), 4)
    repeated = {key: array[rows] for key, array in answers.items()}
    assert interval(name, repeated, rows) == pytest.approx(interval(name, answers))


def test_one_observation_gives_no_interval():
    assert interval("accuracy", {"predicted": [1, 1], "truth": [1, 1]}, [0, 0]) is None
