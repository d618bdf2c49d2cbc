"""Simulated comparisons, through the public function. `pytest -s` prints the rates."""

import numpy as np
import pytest
from scipy.stats import binom

from torchdrop.study import compare
from torchdrop.study.comparison.statistics import Difference, pool_variances

ARMS = ["default", "none", "unidrop", "rdrop"]
TRIALS, ROWS = 1000, 400
# How much an arm's skill varies by seed, and by row whatever the seed. No arm is better on average.
WORLDS = {"seeds": (0.2, 0.0), "rows": (0.0, 0.6), "both": (0.1, 0.3)}


def answers(rng, seeds, world, gain=0.0):
    """Whether each arm is right on each row, in each seed. `gain` is the last arm's."""
    by_seed, by_row = WORLDS[world]
    skill = (
        rng.normal(1, 1, ROWS)
        + rng.normal(0, 0.1, (seeds, 1))
        + rng.normal(0, by_seed, (len(ARMS), seeds, 1))
        + rng.normal(0, by_row, (len(ARMS), 1, ROWS))
        + rng.normal(0, 0.5, (len(ARMS), seeds, ROWS))
    )
    skill[-1] += gain
    return skill > 0


def verdicts(right, by_rows):
    scores = right if by_rows else right.mean(-1)
    found = compare(lambda spec, seed: scores[ARMS.index(spec), seed], ARMS, right.shape[1])
    return [arm["verdict"] for arm in found["arms"][1:]]


def false_verdicts(seeds, world, by_rows, trials=TRIALS):
    rng = np.random.default_rng(seeds)
    runs = (verdicts(answers(rng, seeds, world), by_rows) for _ in range(trials))
    return sum(found != ["unclear"] * 3 for found in runs)


@pytest.mark.parametrize("seeds", [3, 5])
@pytest.mark.parametrize(
    ("world", "by_rows"), [("seeds", True), ("rows", True), ("both", True), ("seeds", False)]
)
def test_equal_arms_get_no_winner_or_loser(seeds, world, by_rows):
    count = false_verdicts(seeds, world, by_rows)
    print(f"\nnoise: {world}, {seeds} seeds, {by_rows=}: {count / TRIALS:.1%} name one")
    assert count <= binom.ppf(0.99, TRIALS, 0.05)


def test_the_seeds_alone_miss_the_luck_of_the_rows():
    count = false_verdicts(5, "rows", by_rows=False, trials=300)
    print(f"\nnoise: rows, 5 seeds, by_rows=False: {count / 300:.1%} name one")
    assert count > 0.1 * 300


@pytest.mark.parametrize(
    ("world", "by_rows"), [("seeds", True), ("rows", True), ("both", True), ("seeds", False)]
)
def test_a_gain_of_three_standard_deviations_is_found(world, by_rows):
    def differences(gain):
        rng = np.random.default_rng(0)
        return [np.diff(answers(rng, 1, world, gain).mean(-1)[[0, -1], 0]) for _ in range(500)]

    gain, wanted = 0.5, 3 * np.std(differences(0))
    for _ in range(4):  # from a gain in accuracy to the gain in skill that gives it
        gain *= wanted / np.mean(differences(gain))
    rng = np.random.default_rng(1)
    runs = [verdicts(answers(rng, 5, world, gain), by_rows)[-1] for _ in range(TRIALS)]
    print(f"\nnoise: {world}, {by_rows=}: {runs.count('better') / TRIALS:.1%} find the gain")
    assert runs.count("better") >= 0.8 * TRIALS


def found_by_seeds_alone(arms, seeds, spreads=(), gain=0.0, trials=4000):
    """Normal scores, with these spreads for the baseline and the next arms, and else 1.

    Returns each trial's verdicts, as 1, 0 or -1. `gain` is the last arm's.
    """
    scores = np.random.default_rng(0).normal(size=(trials, arms, seeds))
    scores[:, : len(spreads)] *= np.array(spreads)[:, None]
    scores[:, -1] += gain
    found = []
    for differences in scores[:, 1:] - scores[:, :1]:
        means, variances = differences.mean(1), differences.var(1, ddof=1)
        rows = zip(means, variances, pool_variances(differences), strict=True)
        halves = [Difference(m, seeds, v, pool=pool).half_width(arms - 1) for m, v, pool in rows]
        found.append(np.sign(means) * (abs(means) > halves))
    return np.array(found)


@pytest.mark.parametrize(("arms", "seeds"), [(7, 5), (7, 3), (4, 3)])
@pytest.mark.parametrize("spreads", [(), (1, 2), (1, 5), (2,), (5,)], ids=str)
def test_one_noisy_arm_or_baseline_brings_no_more_false_verdicts(arms, seeds, spreads):
    rate = found_by_seeds_alone(arms, seeds, spreads).any(1).mean()
    print(f"\n{arms} arms, {seeds} seeds, spreads {spreads}: {rate:.1%} name one")
    assert rate <= 0.05


@pytest.mark.parametrize(("spreads", "least"), [((), 0.7), ((1, 20), 0.65)], ids=str)
def test_seven_arms_and_five_seeds_find_a_gain_of_two_and_a_half_deviations(spreads, least):
    rate = (found_by_seeds_alone(7, 5, spreads, gain=2.5)[:, -1] == 1).mean()
    print(f"\n7 arms, 5 seeds, spreads {spreads}: {rate:.1%} find the gain")
    assert rate >= least


def test_an_arm_five_times_as_noisy_on_noisy_rows_brings_no_more_false_verdicts():
    arms = [*ARMS, "eld", "fraternal", "moredrop"]
    rng, spreads, count = np.random.default_rng(0), np.array([1, 1, 5, 1, 1, 1, 1]), 0
    for _ in range(TRIALS):
        scores = (
            rng.normal(size=(7, 5, 1)) * spreads[:, None, None]
            + rng.normal(0, 5, (7, 1, 100))
            + rng.normal(0, 5, (7, 5, 100))
        )
        found = compare(lambda spec, seed, scores=scores: scores[arms.index(spec), seed], arms, 5)
        count += any(arm["verdict"] != "unclear" for arm in found["arms"][1:])
    print(f"\n7 arms, 5 seeds, rows, one arm noisy: {count / TRIALS:.1%} name one")
    assert count <= 0.05 * TRIALS
