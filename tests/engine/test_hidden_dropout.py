"""Functional dropout that the bytecode does not show is found by the first pass that calls it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.functional import dropout as thin
from torch.utils.checkpoint import checkpoint

import torchdrop as td
from tests.helpers import assert_same, gradients

X = torch.ones(64, 256)


class Alias(nn.Module):
    def forward(self, x):
        return thin(x, 0.5, self.training)


class Static(nn.Module):
    @staticmethod
    def noise(x, training):
        return F.dropout(x, 0.5, training)

    def forward(self, x):
        return self.noise(x, self.training)


class Mixin:
    def noise(self, x):
        return F.dropout(x, 0.5, self.training)


class Mixed(Mixin, nn.Module):
    def forward(self, x):
        return self.noise(x)


def closure(functional=F):
    class Closure(nn.Module):
        def forward(self, x):
            return functional.dropout(x, 0.5, self.training)

    return Closure()


class Holder(nn.Module):
    """Has a weight, so that nothing takes the hidden module's parent for a noise."""

    def __init__(self, hidden):
        super().__init__()
        self.seen, self.hidden = nn.Dropout(0.1), hidden
        hidden.gain = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.hidden(x * self.hidden.gain) + 0 * self.seen(x)


each_form = pytest.mark.parametrize("hidden", [Alias, Static, Mixed, closure])


@each_form
@pytest.mark.parametrize("p", [0, 0.2])
def test_the_rate_that_is_asked_for_is_the_rate_from_the_first_pass_on(hidden, p):
    model = Holder(hidden())
    handle = td.apply(model, td.Dropout(p))
    for _ in range(2):
        assert model(X).eq(0).float().mean().item() == pytest.approx(p, abs=0.02)
    assert [site.path for site in handle.sites] == ["seen", "hidden"]


@each_form
def test_the_dense_pass_has_none_of_it(hidden):
    model = Holder(hidden())
    handle = td.apply(model, "moredrop", loss_fn=F.mse_loss)
    assert torch.equal(model(X, labels=X).logits, X)
    assert handle.metrics["dense_loss"] == 0 < handle.metrics["sub_loss"]
    model = Holder(hidden())
    with td.apply(model, "default").dense():
        assert torch.equal(model(X), X)
        assert torch.equal(model(X), X)


@each_form
def test_monte_carlo_dropout_turns_it_on_in_eval_mode(hidden):
    model = Holder(hidden()).eval()
    with td.apply(model, "default").noisy():
        for _ in range(2):
            assert model(X).eq(0).float().mean().item() == pytest.approx(0.5, abs=0.02)


class Checkpointed(nn.Module):
    def __init__(self, checkpoints):
        super().__init__()
        self.checkpoints, self.seen = checkpoints, nn.Dropout(0.1)
        self.first, self.last = nn.Linear(256, 8), nn.Linear(8, 256)

    def block(self, x):
        return self.last(thin(self.first(x), 0.5, self.training))

    def forward(self, x):
        x = self.seen(x)
        return checkpoint(self.block, x, use_reentrant=False) if self.checkpoints else self.block(x)


def test_the_first_steps_recomputation_sees_the_same_rate():
    results = []
    for checkpoints in (False, True):
        torch.manual_seed(0)
        model = Checkpointed(checkpoints)
        td.apply(model, "moredrop:p=0.2", loss_fn=F.mse_loss)
        results.append([gradients(model, model(X, labels=X).loss) for _ in range(2)])
    assert_same(*results)


def test_the_call_that_finds_it_in_a_context_runs_once():
    model = nn.Sequential(nn.BatchNorm1d(256), Holder(Alias()))
    with td.apply(model, "default").dense():
        model(X)
    assert model[0].num_batches_tracked == 1
