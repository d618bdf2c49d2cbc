"""Other code that uses the model while a pass is open: a framework's loop, or another thread."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchdrop as td
from tests import families
from tests.helpers import snapshot

X = torch.linspace(-2, 2, 48).view(8, 6)


class Functional(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.5, self.training)


@pytest.mark.parametrize("build", [lambda: families.mlp(0.5), Functional])
def test_a_loop_that_sets_the_mode_does_not_change_a_context(build):
    model = build().eval()
    expected, handle = model(X), td.apply(model, "default")
    with handle.noisy():
        model.eval()
        assert not torch.equal(model(X), model(X))
    assert torch.equal(model(X), expected)
    with handle.dense():
        model.train()
        assert torch.equal(model(X), expected)
    assert all(module.training for module in model.modules())


def yield_inside(module):
    """Make threads take turns in the middle of a forward."""
    module.register_forward_pre_hook(lambda *_: time.sleep(0.002))


def test_each_thread_gets_the_loss_of_its_own_labels():
    model = families.mlp(0.3).eval()
    logits = model(X).detach()
    td.apply(model, "moredrop", loss_fn=F.cross_entropy)
    yield_inside(model[-1])
    labels = [torch.full((8,), i % 3) for i in range(12)]
    with ThreadPoolExecutor(4) as pool:
        losses = list(pool.map(torch.no_grad()(lambda y: model(X, labels=y).loss), labels))
    assert losses == [F.cross_entropy(logits, y) for y in labels]


def test_monte_carlo_in_one_thread_leaves_inference_in_another_exact():
    model = families.mlp(0.5).eval()
    expected = model(X).detach()
    td.apply(model, "dropout:p=0.5")
    yield_inside(model[0])
    before = snapshot(model)

    @torch.no_grad()
    def work(i):
        return td.mc_predict(model, X, 4).std.min() > 0 if i % 3 == 0 else model(X).equal(expected)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(24)))
    assert snapshot(model) == before


def test_a_call_beside_another_threads_context_is_refused_and_its_own_context_waits():
    model = families.mlp(0.5).eval()
    expected, handle = model(X), td.apply(model, "dropout:p=0.5")

    def dense():
        with handle.dense():
            return model(X)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda barrier: barrier.wait(), [threading.Barrier(2)] * 2))  # starts both
        with handle.noisy():
            waiting = pool.submit(dense)
            with pytest.raises(td.TorchdropError, match="another thread"):
                pool.submit(torch.no_grad()(lambda: model(X))).result()
        assert torch.equal(waiting.result(), expected)


def test_threads_that_the_users_code_starts_under_a_patch_share_it():
    model = families.mlp(0.5).eval()
    expected, handle = model(X), td.apply(model, "moredrop")
    with handle.noisy(), ThreadPoolExecutor(2) as pool:
        assert not any(map(expected.equal, pool.map(torch.no_grad()(model), [X] * 4)))
    model.train()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        handle.loss(lambda: pool.submit(model, X).result(timeout=20).mean())
    assert handle.metrics["dense_loss"] == pytest.approx(expected.mean().item())


class Forces(nn.Linear):
    def forward(self, x):
        if torch.is_grad_enabled():
            return super().forward(x)
        self.barrier.wait(20)
        with torch.enable_grad():
            return self(x).detach()


def test_two_threads_can_run_a_model_that_calls_itself_with_gradients():
    model = Forces(6, 2).eval()
    model.barrier, expected = threading.Barrier(2), model(X)
    td.apply(model, "dropconnect")
    with ThreadPoolExecutor(2) as pool:
        assert all(map(expected.equal, pool.map(torch.no_grad()(model), [X, X], timeout=20)))
