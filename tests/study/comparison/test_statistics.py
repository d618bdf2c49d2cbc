from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from torchdrop.scoring.metrics import score
from torchdrop.study.comparison.statistics import Difference, pseudo_values


def test_without_rows_it_is_the_paired_t_interval_at_bonferronis_level():
    ours, theirs = np.random.default_rng(0).normal(size=(2, 5))
    found = Difference.of(ours - theirs)
    low, high = stats.ttest_rel(ours, theirs).confidence_interval(1 - 0.05 / 3)
    half = found.half_width(3)
    assert (found.mean - half, found.mean + half) == pytest.approx((low, high))


def test_the_variances_are_those_of_the_two_way_model():
    rng, seeds, rows = np.random.default_rng(0), 200, 2000
    parts = (
        rng.normal(0, 0.1, (seeds, 1)) + rng.normal(0, 2, rows) + rng.normal(0, 3, (seeds, rows))
    )
    found = Difference.of(parts.mean(1), parts, rows)
    assert found.of_residual == pytest.approx(3**2 / rows, rel=0.02)
    assert found.of_rows == pytest.approx(2**2 / rows, rel=0.1)
    assert found.of_seed == pytest.approx(0.1**2 + 3**2 / rows, rel=0.25)
    t = stats.t.ppf(1 - 0.025 / 2, [seeds - 1, rows - 1])
    formula = np.sqrt(t[0] ** 2 * found.of_seed / seeds + t[1] ** 2 * found.of_rows)
    assert found.half_width(2) == pytest.approx(formula)


@pytest.mark.parametrize("won", [1, 2, 3, 4, 5, 8, 12])
def test_seeds_that_all_agree_prove_no_more_than_the_sign_test(won):
    parts = np.tile(np.arange(500) < won, (5, 1)).astype(float)
    found = Difference.of(parts.mean(1), parts, 500)
    assert (found.mean > found.half_width(1)) == (stats.binomtest(won, won).pvalue < 0.05)


def test_a_few_rows_that_all_agree_do_not_prove_two_methods_equal():
    found = Difference.of(np.zeros(5), np.zeros((5, 20)), 20)
    assert found.half_width(1) == pytest.approx(3 / 20, rel=0.1)  # the rule of three


@pytest.mark.parametrize("metric", ["accuracy", "matthews", "f1_macro", "pearson"])
def test_pseudo_values_give_the_spread_of_a_metric_over_fresh_eval_sets(metric):
    rng = np.random.default_rng(0)

    def draw():
        truth = rng.normal(size=400)
        predicted = truth + rng.normal(size=400)
        return (predicted, truth) if metric == "pearson" else (predicted > 0.5, truth > 0.5)

    def error(predicted, truth):
        values = pseudo_values(lambda kept: score(metric, predicted[kept], truth[kept]), 400)
        return values.std(ddof=1) / np.sqrt(len(values))

    spread = np.std([score(metric, *draw()) for _ in range(200)])
    assert np.mean([error(*draw()) for _ in range(2)]) == pytest.approx(spread, rel=0.25)


def test_the_seeds_that_it_asks_for_do_find_the_difference():
    seeds = Difference(mean=1.0, seeds=3, of_seed=1.0).seeds_to_settle(3)
    trials = np.random.default_rng(0).normal(1, 1, (2000, seeds))
    found = np.mean([trial.mean() > Difference.of(trial).half_width(3) for trial in trials])
    assert 0.75 < found < 0.9


def test_no_number_of_seeds_settles_what_the_rows_leave_open():
    found = Difference(1.0, 5, of_seed=0.1, of_residual=0.1, of_rows=0.5, groups=100)
    assert found.seeds_to_settle(1) is None
    assert found.rows_to_settle(1, 10) == 5
    assert replace(found, mean=0.0).rows_to_settle(1, 10) is None


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.integers(2, 6), st.integers(3, 30), st.floats(0.01, 100), st.integers(0, 1000))
def test_the_width_follows_the_units_and_ignores_order_and_sign(seeds, rows, scale, seed):
    rng = np.random.default_rng(seed)
    parts = rng.normal(size=(seeds, rows)) + rng.normal(size=rows)
    other = -scale * parts[rng.permutation(seeds)][:, rng.permutation(rows)]
    first, second = (Difference.of(x.mean(1), x, rows) for x in (parts, other))
    assert second.half_width(2) == pytest.approx(scale * first.half_width(2))
    assert first.half_width(3) > first.half_width(2) >= Difference.of(parts.mean(1)).half_width(2)


def test_copies_leave_the_pseudo_values_as_they_were():
    right = np.random.default_rng(0).random(40) < 0.7
    once = pseudo_values(lambda kept: right[kept].mean(), 40)
    thrice = pseudo_values(lambda kept: np.tile(right, 3)[kept].mean(), 120, list(range(40)) * 3)
    assert np.allclose(once, thrice)
