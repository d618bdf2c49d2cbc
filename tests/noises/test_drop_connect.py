import copy

import pytest
import torch
from torch import nn

import torchdrop as td
from tests import families
from tests.helpers import assert_same, step, zero_share


def test_weights_are_dropped_afresh_and_scaled():
    model = nn.Sequential(nn.Linear(100, 100, bias=False))
    td.apply(model, td.DropConnect(0.3))
    first, second = (model(torch.eye(100)).T for _ in range(2))
    assert zero_share([first]) == pytest.approx(0.3, abs=0.02)
    assert (first.eq(0) & second.eq(0)).float().mean() == pytest.approx(0.09, abs=0.02)
    assert_same(first, model[0].weight * first.ne(0) / 0.7)
    first.sum().backward()
    assert_same(model[0].weight.grad, first.ne(0) / 0.7)


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_the_weights_themselves_are_never_changed(family):
    model = families.build(family)
    parameters, values = list(model.parameters()), copy.deepcopy(model.state_dict())
    td.apply(model, td.DropConnect(0.5))
    step(model, families.batch(family))
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    torch.testing.assert_close(model.state_dict(), values, rtol=0, atol=0)
