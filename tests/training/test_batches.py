import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchdrop.tasks.model import EncodedSplit
from torchdrop.training.batches import SeededSampler, TokenBatches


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


@given(
    st.lists(st.integers(1, 40), min_size=1, max_size=200), st.integers(1, 99), st.integers(1, 3)
)
def test_token_batches_keep_the_budget_and_share_every_row_out(lengths, tokens, ranks):
    samplers = [
        TokenBatches(EncodedSplit(None, lengths), tokens, 0, r, ranks) for r in range(ranks)
    ]
    shares = [list(sampler) for sampler in samplers]
    assert {len(share) for share in shares} == {len(samplers[0])}
    batches = [batch for share in shares for batch in share]
    assert sorted(row for batch in set(map(tuple, batches)) for row in batch) == [
        *range(len(lengths))
    ]
    assert all(len(b) == 1 or len(b) * max(lengths[row] for row in b) <= tokens for b in batches)


def test_token_batches_are_new_in_each_epoch():
    sampler = TokenBatches(EncodedSplit(None, [5] * 100), 50, 0)
    first = set(map(frozenset, sampler))
    sampler.set_epoch(1)
    assert not first & set(map(frozenset, sampler))
