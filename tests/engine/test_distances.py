"""Divergences taken in chunks, against their formulas."""

import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st

import torchdrop as td
from benchmarks.measure import peak_bytes

CLASSES = 20_000  # so many that 9 rows make two chunks


def kl(a, b):
    return (a.softmax(-1) * (a.log_softmax(-1) - b.log_softmax(-1))).sum(-1)


FORMULAS = {
    "kl": kl,
    "divergence": lambda a, b: (kl(a, b) + kl(b, a)) / 2,
    "squared_error": lambda a, b: (a - b).square().mean(-1),
}


def distance(name, a, b, mask):
    first, second = (td.Result(torch.zeros(()), x, mask) for x in (a, b))
    return getattr(first, name)(second)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.sampled_from(list(FORMULAS)), st.integers(1, 12), st.sampled_from([None, 0.3, 1]))
def test_value_and_gradients_are_the_formulas(name, length, share):
    torch.manual_seed(0)
    a, b = (torch.randn(2, length, CLASSES, dtype=torch.double, requires_grad=True) for _ in "ab")
    mask = None if share is None else torch.rand(2, length) < share
    rows = FORMULAS[name](a, b)
    expected = rows.mean() if mask is None else rows[mask].sum() / mask.sum().clamp(min=1)
    found = distance(name, a, b, mask)
    results = [(x, torch.autograd.grad(3 * x, (a, b))) for x in (found, expected)]
    torch.testing.assert_close(*results, rtol=1e-9, atol=1e-14)


@pytest.mark.parametrize("name", FORMULAS)
def test_a_gradient_penalty_can_differentiate_it_again(name):
    a, b = (torch.randn(9, CLASSES, dtype=torch.double, requires_grad=True) for _ in "ab")
    results = []
    for value in (distance(name, a, b, None), FORMULAS[name](a, b).mean()):
        (slope,) = torch.autograd.grad(value, a, create_graph=True)
        results.append(torch.autograd.grad(slope.square().sum(), (a, b)))
    torch.testing.assert_close(*results, rtol=1e-7, atol=1e-18)


@pytest.mark.parametrize("name", FORMULAS)
def test_infinite_logits_and_unlabelled_rows_leave_it_finite(name):
    a, b = (torch.randn(12, CLASSES, dtype=torch.bfloat16) for _ in "ab")
    a[:, 0], b[:, 0], a[0] = -torch.inf, -torch.inf, torch.nan
    found = distance(name, a.requires_grad_(), b, torch.arange(12) > 0)
    expected = FORMULAS[name](a[1:, 1:].float(), b[1:, 1:].float()).mean()
    assert float(found.detach()) == pytest.approx(float(expected.detach()), rel=1e-3)
    assert torch.autograd.grad(found, a)[0].isfinite().all()


def test_multi_label_kl_is_each_labels_bernoulli_divergence():
    a, b = torch.randn(2, 5, 3)
    first, second = (td.Result(torch.zeros(()), x, kind="multilabel") for x in (a, b))
    p, q = a.sigmoid(), b.sigmoid()
    expected = p * (p / q).log() + (1 - p) * ((1 - p) / (1 - q)).log()
    torch.testing.assert_close(first.kl(second), expected.mean())


@pytest.mark.parametrize("spec", ["rdrop", "simcut", "fraternal", "eld"])
def test_a_language_model_holds_at_most_eight_tensors_like_its_logits(spec):
    model = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=5000, n_embd=4, n_layer=1, n_head=2))
    td.apply(model.train(), spec)
    ids = torch.randint(5000, (8, 64))
    peak = peak_bytes(lambda: model(ids, labels=ids).loss.backward(), [], torch.device("cpu"))
    assert peak < 8 * ids.numel() * 5000 * 4
