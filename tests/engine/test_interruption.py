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
from tests.helpers import IMAGE_NOISES, METHODS, gradients, snapshot, step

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


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def normed_mlp():
    return nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.Dropout(0.3), nn.Linear(16, 3))


def raise_once(register, error):
    def hook(*_):
        registered.remove()
        raise error

    registered = register(hook)


@pytest.mark.parametrize(("family", "spec"), CASES)
@settings(max_examples=2)
@given(forward=st.floats(0.3, 0.8), backward=st.floats(0.1, 0.9))
def test_ctrl_c_at_any_operation_leaves_no_trace(family, spec, forward, backward):
    model = families.build(family, num_hidden_layers=1, depths=[1, 1, 1])
    batch = families.batch(family)
    handle = td.apply(model, spec)
    step(model, batch)
    undisturbed, counted = copy.deepcopy(model), copy.deepcopy(model)
    step(counted, batch)  # a copy has first passes of its own
    torch.manual_seed(0)
    with Interrupt() as counter:
        counted(**batch)
    before, statistics = snapshot(model), copy.deepcopy(dict(model.named_buffers()))
    torch.manual_seed(0)
    with pytest.raises(KeyboardInterrupt), Interrupt(max(1, int(forward * counter.count))):
        model(**batch)
    assert torch.is_grad_enabled()
    assert snapshot(model) == before
    assert handle.state_dict() == td.handle_of(undisturbed).state_dict()
    assert_equal(dict(model.named_buffers()), statistics)

    # A forward pass that has ended counts, so the undisturbed model takes it too.
    torch.manual_seed(0)
    loss = undisturbed(**batch).loss
    with Interrupt() as counter:
        gradients(undisturbed, loss)
    torch.manual_seed(0)
    loss = model(**batch).loss
    with pytest.raises(KeyboardInterrupt), Interrupt(max(1, int(backward * counter.count / 2))):
        loss.backward()
    assert snapshot(model) == before
    assert_equal(model.state_dict(), undisturbed.state_dict())
    expected = undisturbed.eval()(**batch).logits
    for one in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model), model):
        assert_equal(one.eval()(**batch).logits, expected)
    assert_equal(step(model.train(), batch, seed=1), step(undisturbed.train(), batch, seed=1))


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
