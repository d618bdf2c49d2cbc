import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchdrop.study.sampler import SeededSampler


@given(st.lists(st.integers(1, 99), min_size=1, max_size=300), st.integers(1, 9), st.booleans())
def test_an_epoch_has_every_row_once(lengths, batch_size, grouped):
    sampler = SeededSampler(len(lengths), batch_size, 0, lengths if grouped else None)
    assert sorted(sampler) == list(range(len(lengths)))


def test_the_order_depends_on_seed_and_epoch_alone():
    def order(seed, epoch):
        torch.rand(1), np.random.rand()
        sampler = SeededSampler(100, 4, seed, list(range(100)))
        sampler.set_epoch(epoch)
        return list(sampler)

    assert order(0, 0) == order(0, 0)
    assert len({tuple(order(*key)) for key in [(0, 0), (0, 1), (1, 0)]}) == 3


def test_batches_need_almost_no_padding():
    lengths = np.random.default_rng(0).integers(5, 100, 3210)
    batches = lengths[list(SeededSampler(3210, 32, 0, lengths))][:3200].reshape(-1, 32)
    assert batches.max(1).sum() * 32 < 1.05 * batches.sum()
