"""Which trial wins, against the paired t-test as SciPy does it."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from torchdrop.study.fitting.recipes import Recipe
from torchdrop.study.fitting.trials import Trial, is_clearly_better, winner_of

ROWS = range(100)


def trial(losses, method="default", **recipe):
    rows = list(range(len(losses)))
    return Trial(Recipe("m", method=method, **recipe), rows, None, {}, np.array(losses), 1, 0, 0)


@given(seed=st.integers(0, 1000), gain=st.floats(0, 0.4), tests=st.integers(1, 10))
def test_a_win_is_a_one_sided_paired_t_test(seed, gain, tests):
    theirs, noise = np.random.default_rng(seed).normal(size=(2, 100))
    ours = theirs + noise - gain
    p = stats.ttest_rel(ours, theirs, alternative="less").pvalue
    assert is_clearly_better(trial(ours), trial(theirs), ROWS, tests) == (p < 0.05 / tests)


def test_copies_of_a_row_are_no_further_evidence():
    gains = np.repeat([0.5, -0.3, 0.4, -0.2, 0.3], 20)
    ours, theirs = trial(1 - gains), trial(np.ones(100))
    assert is_clearly_better(ours, theirs, ROWS)
    assert not is_clearly_better(ours, theirs, np.arange(100) // 20)


def test_among_equal_recipes_the_first_is_seldom_replaced():
    generator, replaced = np.random.default_rng(0), 0
    for _ in range(400):
        trials = list(map(trial, generator.exponential(size=(8, 100))))
        replaced += winner_of(trials, ROWS, True) is not trials[0]
    assert 0 < replaced / 400 < 0.07


@pytest.mark.parametrize(
    ("lead", "presumes", "winner"), [(0.02, True, 1), (0.5, True, 0), (-0.02, False, 0)]
)
def test_frozen_or_fine_tuned_is_presumed_until_the_rows_say_otherwise(lead, presumes, winner):
    noise = np.resize([0.5, -0.5], 100)
    trials = [trial(2 + noise - lead, None), trial(np.full(100, 2.0))]
    assert winner_of(trials, ROWS, presumes) is trials[winner]


@pytest.mark.parametrize(("lead", "winner"), [(0.02, 1), (-0.02, 0)])
def test_unlabelled_rows_only_need_a_lower_loss(lead, winner):
    noise = np.resize([0.5, -0.5], 100)
    trials = [trial(np.full(100, 2.0)), trial(2 + noise - lead, "consistency", unlabelled=True)]
    assert winner_of(trials, ROWS, True) is trials[winner]
