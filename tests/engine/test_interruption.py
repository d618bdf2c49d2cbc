"""After an exception at any point of a step, the model is as if the step had never begun."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import torchdrop as td
from tests import families
from tests.helpers import IMAGE_NOISES, METHODS, snapshot, step

CASES = [("bert", spec) for spec in METHODS]
CASES += [("resnet", f"{spec}+moredrop") for spec in IMAGE_NOISES]
CASES += [("resnet", "droppath:p=0.5"), ("resnet", "moredropl")]
X, Y = torch.linspace(-2, 2, 48).view(8, 6), torch.arange(8) % 3


class Interrupt(TorchDispatchMode):
    """Counts torch's operations, and presses Ctrl-C at one of them."""

    def __init__(self, at=None):
        super().__init__()
        self.at, self.count = at, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += 1
        if self.count == self.at:
            raise KeyboardInterrupt
        return func(*args, **(kwargs or {}))


def normed_mlp():
    return nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.Dropout(0.3), nn.Linear(16, 3))


def raise_once(register, error):
    def hook(*_):
        registered.remove()
        raise error

    registered = register(hook)


@pytest.mark.parametrize(("family", "spec"), CASES)
@settings(max_examples=2)
@given(share=st.floats(0.3, 0.8))
def test_ctrl_c_at_any_operation_leaves_no_trace(family, spec, share):
    model = families.build(family, num_hidden_layers=1, depths=[1, 1, 1])
    batch = families.batch(family)
    handle = td.apply(model, spec)
    step(model, batch)
    torch.manual_seed(0)
    with Interrupt() as counter:
        model(**batch)
    undisturbed = copy.deepcopy(model)
    before, statistics = snapshot(model), copy.deepcopy(dict(model.named_buffers()))
    torch.manual_seed(0)
    with pytest.raises(KeyboardInterrupt), Interrupt(max(1, int(share * counter.count))):
        model(**batch)
    assert torch.is_grad_enabled()
    assert snapshot(model) == before
    assert handle.state_dict() == td.handle_of(undisturbed).state_dict()
    torch.testing.assert_close(dict(model.named_buffers()), statistics, rtol=0, atol=0)
    expected = step(undisturbed, batch, seed=1)
    torch.testing.assert_close(step(model, batch, seed=1), expected, rtol=0, atol=0)


@pytest.mark.parametrize("spec", ["moredrop", "worstcasedrop", "moredropl", "dropconnect"])
@pytest.mark.parametrize("through_function", [False, True])
def test_ctrl_c_in_the_first_step_leaves_a_model_that_evaluates_and_saves(spec, through_function):
    model = normed_mlp()
    expected = copy.deepcopy(model).eval()(X)
    handle = td.apply(model, spec, loss_fn=F.cross_entropy)
    raise_once(model[-1].register_forward_pre_hook, KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        if through_function and spec != "moredropl":
            handle.loss(lambda: model(X, labels=Y).loss)
        else:
            model(X, labels=Y)
    assert torch.equal(model.eval()(X), expected)
    assert torch.equal(pickle.loads(pickle.dumps(model))(X), expected)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
def test_an_error_in_backward_leaves_the_model_unpatched(error):
    model = normed_mlp()
    saved = copy.deepcopy(model.state_dict())
    td.apply(model, "moredrop:p=0.5", loss_fn=F.cross_entropy)
    before = snapshot(model)
    raise_once(model[0].weight.register_hook, error)
    with pytest.raises(error):
        model(X, labels=Y).loss.backward()
    assert snapshot(model) == before
    model.load_state_dict(saved)
    model.eval()(X)
    torch.testing.assert_close(model.state_dict(), saved, rtol=0, atol=0)
