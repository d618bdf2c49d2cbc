import copy
import json
import math

import pytest
import torch
import torch.nn.functional as F

import torchdrop as td
from tests import families
from tests.helpers import gradients, record_calls

X, Y = torch.linspace(-2, 2, 192).view(32, 6).mul(7).sin() * 3, torch.arange(32) % 3


def fitted():
    """A model at which the dense and the noisy gradient are far apart."""
    model = families.mlp()
    optimiser = torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(30):
        gradients(model, F.cross_entropy(model(X), Y))
        optimiser.step()
    return model


def mean_gradient(model, method, steps):
    with td.apply(model, method, loss_fn=F.cross_entropy):
        model.zero_grad()
        for _ in range(steps):
            model(X, labels=Y).loss.backward()
    return torch.cat([p.grad.flatten() for p in model.parameters()]) / steps


@pytest.mark.parametrize("alpha", [1, 2])
def test_the_mean_gradient_is_close_to_that_of_two_passes(alpha):
    model = fitted()
    full = mean_gradient(model, td.MoReDrop(0.7, alpha=alpha), 1500)
    single = mean_gradient(model, td.MoReDrop(0.7, alpha=alpha, single_pass=True), 3000)
    error = (single - full).norm()
    assert error < 0.15 * full.norm()
    assert 2 * error < (mean_gradient(model, "none", 1) - full).norm()


def test_a_step_is_one_pass_that_is_noisy_with_probability_w():
    model = fitted()
    calls = record_calls(model[3])
    handle = td.apply(model, td.MoReDrop(0.7, single_pass=True), loss_fn=F.cross_entropy)
    means, ws, noisy = {}, [], 0
    for _ in range(600):
        gap = means["sub_loss"] - means["dense_loss"] if len(means) == 2 else 0
        output = model(X, labels=Y)
        assert output.loss.item() == pytest.approx(F.cross_entropy(output.logits, Y).item())
        assert handle.metrics["gap"] == pytest.approx(gap, abs=1e-5)
        name = "dense_loss" if calls[-1][0].all() else "sub_loss"
        means[name] = 0.8 * means.get(name, output.loss.item()) + 0.2 * handle.metrics[name]
        ws.append(0.5 / math.cosh(gap / 2) ** 2)
        noisy += name == "sub_loss"
    assert len(calls) == 600
    assert noisy / 600 == pytest.approx(sum(ws) / 600, abs=0.06)


@pytest.mark.filterwarnings("ignore::torchdrop.objectives.moredrop.LargeGapWarning")  # on purpose
def test_a_stale_mean_is_refreshed_by_a_rare_pass_without_gradients():
    model = fitted()
    calls = record_calls(model[3])
    handle = td.apply(model, td.MoReDrop(0.7, single_pass=True), loss_fn=F.cross_entropy)
    handle.load_state_dict(handle.state_dict() | {"memory": {"dense": 0.0, "sub": 500.0}})
    for _ in range(100):
        model(X, labels=Y).loss.backward()
    assert [output.requires_grad for _, output in calls].count(False) == 4
    assert handle.state_dict()["memory"]["sub"] < 300


def test_it_resumes_exactly():
    def train(model, steps):
        for _ in range(steps):
            gradients(model, model(X, labels=Y).loss)
            torch.optim.SGD(model.parameters(), 0.1).step()

    method = td.MoReDrop(0.7, alpha=2, single_pass=True)
    model, resumed = fitted(), families.mlp()
    handle = td.apply(model, method, loss_fn=F.cross_entropy)
    train(model, 23)
    saved = (
        copy.deepcopy(model.state_dict()),
        json.dumps(handle.state_dict()),
        torch.get_rng_state(),
    )
    train(model, 30)
    resumed.load_state_dict(saved[0])
    twin = td.apply(resumed, method, loss_fn=F.cross_entropy)
    twin.load_state_dict(json.loads(saved[1]))
    torch.set_rng_state(saved[2])
    train(resumed, 30)
    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert twin.state_dict() == handle.state_dict()


@pytest.mark.parametrize("settings", [{"stop_gradient": True}, {"alpha": 2.5}])
def test_settings_that_it_cannot_sample_are_refused(settings):
    with pytest.raises(td.TorchdropError, match="single_pass"):
        td.MoReDrop(single_pass=True, **settings)
