from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from torchdrop.data.sampling import hold_out, subset

sizes = st.lists(st.integers(1, 60), min_size=2, max_size=6)
seeds = st.integers(0, 1000)


def labels(sizes):
    return [f"class {i}" for i, size in enumerate(sizes) for _ in range(size)]


@given(sizes, seeds)
def test_the_held_out_fifth_is_stratified_and_leaves_every_class_in_train(sizes, seed):
    targets = labels(sizes)
    train, held = hold_out(targets, seed)
    assert sorted(train + held) == list(range(len(targets)))
    assert {targets[i] for i in train} == set(targets)
    assert abs(len(held) - len(targets) / 5) <= 1.2
    taken = Counter(targets[i] for i in held)
    assert all(abs(taken[name] - size / 5) < 3 for name, size in Counter(targets).items())
    assert hold_out(targets, seed) == (train, held)


@given(sizes, st.integers(1, 100), seeds)
def test_a_subset_has_the_size_asked_for_and_as_many_classes_as_fit(sizes, size, seed):
    targets = labels(sizes)
    rows = subset(targets, size, seed)
    assert len(set(rows)) == min(size, len(targets))
    assert len({targets[i] for i in rows}) == min(size, len(sizes))


def test_numbers_are_held_out_from_their_whole_range():
    _, held = hold_out([float(i) for i in range(100)], seed=0)
    assert Counter(i // 10 for i in held) == dict.fromkeys(range(10), 2)
