"""Run by test_second_device.py. Trains on the simulated device, and saves what each case showed."""

import itertools
import sys
import warnings
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchdrop as td
from tests import families
from tests.helpers import IMAGE_NOISES, METHODS, step
from torchdrop.settings import TrainingSettings
from torchdrop.training.loop import TrainingLoop
from torchdrop.training.optimizers import make_optimizer

WHOLE = [("bert", spec) for spec in METHODS] + [("llama", "unidrop+moredrop")]
WHOLE += [("resnet", "+".join([*IMAGE_NOISES, "droppath", "moredrop"]))]
OPTIMIZERS = ["adamw", "sgd"]
SPLIT = [
    (spec, again) for spec in ("moredrop", "eld", "layerdrop:p=0.3") for again in (True, False)
]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.dropout = nn.Linear(16, 16), nn.Dropout(0.3)

    def forward(self, x):
        x = x.to(self.linear.weight.device)
        return x + self.dropout(self.linear(x).tanh())


class OverTwoDevices(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.reentrant = nn.Linear(6, 16), None
        self.blocks, self.head = nn.ModuleList(Block() for _ in range(6)), nn.Linear(16, 3)

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks[:-1]:
            plain = self.reentrant is None
            x = block(x) if plain else checkpoint(block, x, use_reentrant=self.reentrant)
        return self.head(self.blocks[-1](x).to(self.head.weight.device))


def on_the_device(device, family, spec):
    model = device.move(families.build(family, num_hidden_layers=1, depths=[1, 1, 1]))
    batch = {name: x.to(device.DEVICE) for name, x in families.batch(family, size=2).items()}
    td.apply(model, spec)
    for _ in range(2):
        device.waits.clear()
        loss, gradients = step(model, batch)
    waits = list(device.waits)
    is_finite = all(bool(x.isfinite().all()) for x in (loss, *gradients.values()))
    complete = gradients.keys() == dict(model.named_parameters()).keys()
    return {"waits": waits, "trains": is_finite and complete}


def over_two_devices(device, spec, reentrant):
    model, batch = OverTwoDevices(), {"x": torch.randn(8, 6), "labels": torch.arange(8) % 3}
    for part in (model.blocks[-1], model.head):
        device.move(part)
    with td.apply(model, spec, loss_fn=F.cross_entropy):
        found = []
        for model.reentrant in (None, reentrant):
            found.append(step(model, batch)[1]["first.weight"])
    return found


def in_the_loop(device, name):
    """Return what the third step waited for and copied, and what a resume then draws."""
    model = device.move(families.build("bert", num_hidden_layers=1))
    td.apply(model, "unidrop+moredrop")
    settings = TrainingSettings(model="", method="", optimizer=name, lr=0.1)
    optimizer = make_optimizer(model, settings, 0.999)
    loop, seen = TrainingLoop(model, optimizer, lambda _: 0.1, 3, max_grad_norm=1.0), []

    def after_step():
        seen.append({"waits": list(device.waits), "copies": list(device.copies)})
        device.waits.clear()
        device.copies.clear()

    loop.train(itertools.repeat([families.batch("bert", size=2)] * 2), after_step)
    state, draws = loop.state_dict(), []
    for _ in range(2):
        draws.append(torch.rand(3, device=device.DEVICE).tolist())
        loop.load_state_dict(state)
    return {**seen[-1], "loss": loop.metrics()["loss"], "draws": draws}


def main(path):
    from tests.devices import simulated

    warnings.simplefilter("error", td.TorchdropWarning)
    on_host = torch.Generator
    # torch makes no generator for a backend that is written in Python.
    stand_in = mock.Mock(wraps=torch, Generator=lambda device: on_host())
    stand_in.default_generator = torch.default_generator
    with simulated.Factories(), mock.patch("torchdrop.engine.patching.randomness.torch", stand_in):
        found = {case: on_the_device(simulated, *case) for case in WHOLE}
        found |= {case: over_two_devices(simulated, *case) for case in SPLIT}
        found |= {name: in_the_loop(simulated, name) for name in OPTIMIZERS}
    torch.save(found, path)


if __name__ == "__main__":
    main(sys.argv[1])
