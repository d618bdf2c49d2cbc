"""Simulated comparisons, through the public function. `pytest -s` prints the rates."""

import numpy as np
import pytest
from scipy.stats import binom

from torchdrop.study import compare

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
def test_f5_equal_arms_get_no_winner_or_loser(seeds, world, by_rows):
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
