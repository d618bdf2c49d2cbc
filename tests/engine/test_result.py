import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Bernoulli, Categorical, kl_divergence

import torchdrop as td
from tests.helpers import assert_same

ZERO = torch.zeros(())
KINDS = ["classification", "regression", "multilabel"]


def divergence(first, second, mask=None, kind=None):
    return td.Result(ZERO, first, mask, kind).divergence(td.Result(ZERO, second, mask, kind))


@given(st.integers(0, 999), st.integers(1, 6), st.integers(2, 9), st.sampled_from(KINDS))
def test_divergence_is_its_formula(seed, rows, columns, kind):
    torch.manual_seed(seed)
    first, second = 3 * torch.randn(2, rows, columns, dtype=torch.double)
    if kind == "regression":
        expected = F.mse_loss(first, second)
    else:
        law = Categorical if kind == "classification" else Bernoulli
        p, q = law(logits=first), law(logits=second)
        expected = ((kl_divergence(p, q) + kl_divergence(q, p)) / 2).mean()
    assert_same(divergence(first, second, kind=kind), expected)


@given(st.integers(0, 999), st.integers(1, 5), st.sampled_from(KINDS))
def test_repeating_the_batch_or_adding_masked_rows_changes_nothing(seed, extra, kind):
    torch.manual_seed(seed)
    pair = torch.randn(2, 4, 3)
    expected = divergence(*pair, kind=kind)
    assert_same(divergence(*pair.repeat(1, 2, 1), kind=kind), expected)
    padded = torch.cat([pair, torch.full((2, extra, 3), math.nan)], dim=1)
    assert_same(divergence(*padded, mask=torch.arange(4 + extra) < 4, kind=kind), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kind", KINDS)
def test_extreme_logits_give_finite_values_and_gradients(dtype, kind):
    rows = [[1e4, -1e4, -math.inf, -math.inf], [-1e4, 1e4, -math.inf, 0]]
    logits = torch.tensor(rows, dtype=dtype, requires_grad=True)
    value = divergence(logits[:1], logits[1:], kind=kind)
    assert value.isfinite() and value > 0
    assert torch.autograd.grad(value / 16, logits)[0].isfinite().all()


def test_a_batch_with_no_label_has_no_divergence():
    assert divergence(torch.randn(3, 4), torch.randn(3, 4), mask=torch.zeros(3)) == 0
