"""Small steps that many tests share."""

import copy

import torch
from torch.testing import assert_close

import torchdrop as td

NOISES = [
    "dropout:p=0.2",
    "featuredropout",
    "layerdrop:p=0.5",
    "tokendropout",
    "unidrop",
    "droppath:p=0.5",
    "dropconnect",
    "drophead:p=0.3",
    "mixout",
]
IMAGE_NOISES = ["dropblock:p=0.3", "spatialdropout", "cutout"]
OBJECTIVES = [
    "moredrop:p=0.2",
    "moredrop:p=0.2,stop_gradient=true",
    "moredrop:p=0.2,single_pass=true",
    "moredropl:p=0.3",
    "moredropl:p=0.3,stop_gradient=true",
    "rdrop:p=0.2",
    "fraternal:p=0.2",
    "eld:p=0.2",
    "consistency:p=0.2",
    "worstcasedrop:p=0.2,candidates=3",
    "simcut:p=0.3",
]
METHODS = [*NOISES, *OBJECTIVES, "unidrop+moredrop"]


def gradients(model, loss):
    model.zero_grad(set_to_none=True)
    loss.backward()
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def step(model, inputs, seed=0):
    """The loss and gradients of one seeded training call."""
    torch.manual_seed(seed)
    loss = model(**inputs).loss
    return loss.detach().clone(), gradients(model, loss)


def apply_then_move(model, *specs, **keywords):
    """Apply a method to other weights than the model ends with, as if it had trained since."""
    weights = copy.deepcopy(model.state_dict())
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(0.9)
    handle = td.apply(model, *specs, **keywords)
    model.load_state_dict(weights)
    handle.load_state_dict(handle.state_dict() | {"sites": {}})
    return handle


def assert_same(actual, expected):
    assert_close(actual, expected, rtol=1e-4, atol=2e-5)


def snapshot(model):
    """Every attribute of every module, and the config, in a form that can be compared."""

    def view(value):
        if isinstance(value, dict):
            return {key: id(item) for key, item in value.items()}
        return value if isinstance(value, int | float | str) else id(value)

    modules = [{name: view(v) for name, v in vars(m).items()} for m in model.modules()]
    return modules, model.config.to_dict() if hasattr(model, "config") else None


def record_calls(module):
    """The first input and the output of each call to the module's own ``forward``.

    Unlike a hook, this lies inside whatever a method wraps around the module.
    """
    calls, forward = [], module.forward

    def recording(*args, **kwargs):
        output = forward(*args, **kwargs)
        calls.append((args[0] if args else None, output))
        return output

    module.forward = recording
    return calls


def record_outputs(module):
    """The module's outputs as the rest of the model sees them."""
    outputs = []
    module.register_forward_hook(lambda _module, _args, output: outputs.append(output))
    return outputs


def zero_share(tensors):
    return float(torch.cat([tensor.flatten() for tensor in tensors]).eq(0).float().mean())
