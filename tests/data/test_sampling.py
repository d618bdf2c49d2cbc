import random
from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from torchdrop.data.sampling import assign_folds, hold_out, stratified_order, subset

sizes = st.lists(st.integers(1, 60), min_size=2, max_size=6)
seeds = st.integers(0, 1000)


def split(targets, seed):
    held = hold_out(targets, range(len(targets)), 0.2, seed)
    return tuple([row for row, one in enumerate(held) if one == side] for side in (False, True))


def labels(sizes):
    return [f"class {i}" for i, size in enumerate(sizes) for _ in range(size)]


@given(sizes, seeds)
def test_the_held_out_fifth_is_stratified_and_leaves_every_class_in_train(sizes, seed):
    targets = labels(sizes)
    train, held = split(targets, seed)
    assert sorted(train + held) == list(range(len(targets)))
    assert {targets[i] for i in train} == set(targets)
    assert abs(len(held) - len(targets) / 5) <= 1.2
    taken = Counter(targets[i] for i in held)
    assert all(abs(taken[name] - size / 5) < 3 for name, size in Counter(targets).items())
    assert split(targets, seed) == (train, held)


@given(sizes, st.integers(1, 100), seeds)
def test_a_subset_has_the_size_asked_for_and_as_many_classes_as_fit(sizes, size, seed):
    targets = labels(sizes)
    rows = subset(targets, size, seed)
    assert len(set(rows)) == min(size, len(targets))
    assert len({targets[i] for i in rows}) == min(size, len(sizes))


def test_numbers_are_held_out_from_their_whole_range():
    _, held = split([float(i) for i in range(100)], seed=0)
    assert Counter(i // 10 for i in held) == dict.fromkeys(range(10), 2)


@given(sizes, st.integers(2, 7), seeds)
def test_rows_without_copies_are_split_as_stored_runs_were(sizes, count, seed):
    targets, rng = labels(sizes), random.Random(seed)
    of_class = [[row for row, one in enumerate(targets) if one == n] for n in Counter(targets)]
    dealt = [row for rows in of_class for row in rng.sample(rows, len(rows))]
    folds = assign_folds(targets, range(len(targets)), count, seed)
    assert [folds[row] for row in dealt] == [i % count for i in range(len(dealt))]
    cut = max(len(targets) - max(1, round(len(targets) / 5)), len(sizes))
    assert split(targets, seed)[1] == sorted(stratified_order(targets, seed)[cut:])


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(1, 6)), min_size=5), seeds)
def test_groups_stay_whole_and_the_parts_are_as_even_as_they_allow(drawn, seed):
    targets, groups = [], []
    for label, size in drawn:
        groups += [len(targets)] * size
        targets += [label] * size
    largest = max(size for _, size in drawn)
    folds, held = assign_folds(targets, groups, 5, seed), hold_out(targets, groups, 0.2, seed)
    assert len(set(zip(groups, folds, held, strict=True))) == len(drawn)
    assert set(folds) == set(range(5))
    spread = Counter(zip(targets, folds, strict=True))
    for label in set(targets):
        counts = [spread[label, fold] for fold in range(5)]
        assert max(counts) - min(counts) <= largest
    assert 0 < sum(held) <= len(held) / 5 + largest
    assert {label for label, one in zip(targets, held, strict=True) if not one} == set(targets)
