import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from torchdrop.engine.patching import masks
from torchdrop.engine.patching.intercept import attend

COUNT = 200_001


@given(st.floats(0.001, 0.999), st.integers(0, 2**31))
def test_the_share_dropped_is_the_rate_and_the_mean_is_kept(p, seed):
    torch.manual_seed(seed)
    output = masks.dropout(torch.ones(COUNT), p)
    error = 5 * math.sqrt(p * (1 - p) / COUNT)
    assert output.eq(0).double().mean() == pytest.approx(p, abs=error)
    assert output.double().mean() == pytest.approx(1, abs=error / (1 - p))
    assert len(output.unique()) == 2


@pytest.mark.parametrize("p", [0.0001, 0.003, 0.1, 0.998])
def test_a_rate_between_two_byte_levels_is_exact(p):
    count = 8_000_000
    dropped = count - masks.keep_mask([count], p).sum().item()
    assert dropped == pytest.approx(p * count, abs=4.5 * math.sqrt(count * p * (1 - p)))


@pytest.mark.parametrize("p", [0.003, 0.1, 0.5])
def test_elements_and_masks_are_independent(p):
    first, second = (masks.dropout(torch.ones(COUNT), p).eq(0).double() for _ in range(2))
    pairs = [(first, second), *((first[:-lag], first[lag:]) for lag in (*range(1, 17), 64, 384))]
    for pair in pairs:
        assert abs(torch.corrcoef(torch.stack(pair))[0, 1]) < 5 / math.sqrt(COUNT)
    for lane in range(8):
        assert first[lane::8].mean() == pytest.approx(p, abs=4.5 * math.sqrt(8 * p / COUNT))


@given(
    st.lists(st.integers(0, 5), max_size=3),
    st.sampled_from([torch.float32, torch.float64, torch.bfloat16, torch.float16]),
)
def test_the_gradient_passes_through_the_same_mask(shape, dtype):
    x = torch.ones(shape, dtype=dtype, requires_grad=True)
    output = masks.dropout(x.mT if x.ndim > 1 else x, 0.5)
    output.sum().backward()
    assert output.dtype == dtype
    assert torch.equal(x.grad.mT if x.ndim > 1 else x.grad, output)


def test_the_second_derivative_is_right():
    def dropped(x):
        torch.manual_seed(0)
        return masks.dropout(x, 0.3) ** 2

    assert torch.autograd.gradgradcheck(
        dropped, torch.randn(7, dtype=torch.double).requires_grad_()
    )


def _blind_row():
    mask = torch.rand(2, 1, 5, 5) > 0.3
    mask[0, 0, 2] = False
    return mask


@pytest.mark.parametrize(
    "options",
    [
        lambda: {},
        lambda: {"is_causal": True},
        lambda: {"scale": 1.0},
        lambda: {"attn_mask": _blind_row()},
        lambda: {"attn_mask": torch.randn(2, 4, 5, 5).masked_fill(~_blind_row(), -math.inf)},
        lambda: {"enable_gqa": True},
    ],
)
def test_our_attention_equals_torchs(options):
    options = options()
    heads = 2 if options.get("enable_gqa") else 4
    qkv = [torch.randn(2, count, 5, 8, requires_grad=True) for count in (4, heads, heads)]
    results = []
    for attention in (attend, F.scaled_dot_product_attention):
        output = attention(*qkv, **options)
        results.append((output, torch.autograd.grad(output.square().sum(), qkv)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
