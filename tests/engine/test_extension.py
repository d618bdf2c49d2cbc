"""A user's own methods, written with public names alone."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn

import torchdrop as td
from tests import families
from tests.helpers import assert_same, record_calls, record_outputs, step


@dataclass(frozen=True)
class Shove(td.Noise):
    p: float = 0.1

    def matches(self, module):
        return isinstance(module, nn.LayerNorm)

    def drop(self, x, rate):
        return x + rate * torch.randn_like(x)


@dataclass(frozen=True)
class Worst(td.Objective):
    p: float | None = None

    def plan(self):
        return [td.Pass(noisy=True), td.Pass(noisy=True)]

    def loss(self, first, second):
        return torch.maximum(first.loss, second.loss)


def test_a_new_noise_gets_specs_patterns_and_schedules():
    model = families.build("bert", dropout=0)
    norm = model.bert.embeddings.LayerNorm
    seen, calls = record_outputs(norm), record_calls(norm)
    handle = td.apply(model, "shove:p=[0:0,1:0.5],exclude=encoder")
    handle.progress = 1
    model(**families.batch("bert", size=64))
    assert [(site.method, site.path) for site in handle.sites] == [
        ("shove", "bert.embeddings.LayerNorm")
    ]
    assert (seen[0] - calls[0][1]).std().item() == pytest.approx(0.5, abs=0.02)


def test_new_methods_get_checkpointing_and_metrics():
    results = []
    for checkpointing in (False, True):
        model = families.build("bert")
        if checkpointing:
            model.activation_checkpointing_enable()
        handle = td.apply(model, Shove(), Worst(0.3))
        results.append(step(model, families.batch("bert")))
        assert handle.metrics["loss"] > handle.metrics["sub_loss"]
    assert_same(*results)


def test_an_incomplete_or_misused_noise_is_refused():
    class Bare(td.Noise):
        pass

    with pytest.raises(td.TorchdropError, match="needs a field `p`"):
        td.apply(families.mlp(), Bare())
    with pytest.raises(td.TorchdropError, match="Shove found no"):
        td.apply(families.mlp(), Shove())
    with pytest.raises(td.TorchdropError, match=r"\[0, 1\)"):
        Shove(1.5)
