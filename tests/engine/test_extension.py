"""A user's own methods, written with public names alone."""

import copy
import json
from dataclasses import dataclass

import pytest
import torch
from torch import nn

import torchdrop as td
from tests import families
from tests.helpers import assert_same, record_calls, record_outputs, step
from torchdrop import extend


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


@dataclass(frozen=True)
class At(td.Noise):
    """Doubles something, by a site of the given class."""

    p: float = 0.5
    site: type = extend.InputSite

    def sites_at(self, model, part):
        return [self.site("doubling", part, self.p, lambda x, rate: x * rate * 4)]


def test_a_noise_reaches_inputs_and_outputs():
    x, layer = torch.ones(2, 3), nn.Linear(3, 2)
    for site, expected in (extend.InputSite, layer(2 * x)), (extend.OutputSite, 2 * layer(x)):
        model = nn.Sequential(layer)
        with td.apply(model, At(site=site, target="0")), pytest.warns(td.TorchdropWarning):
            assert_same(model(x), expected)  # it warns, since this noise draws nothing


@dataclass(frozen=True)
class KeyDropout(td.Noise):
    p: float = 0.5

    def find_sites(self, model):
        return [extend.AttentionSite("keys", a.part, self.p, self.drop) for a in model.attentions]

    def drop(self, weights, rate):
        assert_same(weights.sum(-1), torch.ones(weights.shape[:-1]))
        return extend.masks.drop_slices(weights, rate, [*weights.shape[:-2], 1, weights.shape[-1]])


@pytest.mark.parametrize("family", families.TRANSFORMERS)
def test_a_noise_reaches_attention_weights_under_either_kernel(family):
    results = []
    for kernel in ("eager", None):
        model = families.build(family, dropout=0)
        if kernel:
            model.set_attn_implementation(kernel)
        plain, _ = step(model, families.batch(family))
        td.apply(model, KeyDropout())
        results.append(step(model, families.batch(family)))
        assert results[-1][0] != plain
    assert_same(*results)


class CountingSite(extend.Site):
    def setup(self):
        self.memory["_width"] = self.part.features[1]

    def call(self, patch, rate, forward, x):
        self.fired, output = True, forward(x)
        total = torch.as_tensor(self.memory.get("total", [0.0] * self.memory["_width"]))
        self.memory["total"] = total + torch.rand(self.memory["_width"])
        return output + total


@dataclass(frozen=True)
class Drift(td.Noise):
    p: float = 0.5

    def sites_at(self, model, part):
        return [CountingSite("drift", part, self.p)]


def test_a_sites_state_lasts_through_steps_copies_new_modules_and_json():
    x, model = torch.ones(1, 3), nn.Sequential(nn.Linear(3, 2), nn.Identity())
    fresh, plain = copy.deepcopy(model), model(x)
    handle = td.apply(model, Drift(target="0"))
    torch.manual_seed(0)
    expected = plain + torch.rand(2) + torch.rand(2)
    torch.manual_seed(0)
    model(x), model(x)
    twin, saved = copy.deepcopy(model), json.loads(json.dumps(handle.state_dict()))
    assert list(saved["sites"]["drift at 0"]) == ["total"]
    td.apply(fresh, Drift(target="0")).load_state_dict(saved)
    model[1] = nn.Identity()
    for each in (model, twin, fresh):
        assert_same(each(x), expected)


@dataclass(frozen=True)
class Retry(td.Objective):
    """Runs a sub-model with gradients only after it has seen one without."""

    p: float = 0.5

    def run_passes(self, memory):
        tried = yield td.Pass(noisy=True, grad=False, seed=7, updates_statistics=False)
        again = yield td.Pass(noisy=True, seed=7)
        memory["steps"] = memory.get("steps", 0) + 1
        return extend.Outcome(again.loss, {"change": again.loss - tried.loss})


def test_an_objective_chooses_its_passes_as_it_goes_and_keeps_state():
    model = nn.Sequential(nn.BatchNorm1d(6), *families.mlp(0.1))
    handle = td.apply(model, Retry(), loss_fn=nn.CrossEntropyLoss())
    for _ in range(2):
        model(torch.randn(4, 6), labels=torch.arange(4) % 3).loss.backward()
    assert handle.metrics["change"] == 0
    assert handle.state_dict()["memory"] == {"steps": 2}
    assert model[0].num_batches_tracked == 2


def test_a_target_that_holds_none_of_a_noises_own_sites_is_an_error():
    with pytest.raises(td.TorchdropError, match="KeyDropout found no"):
        td.apply(families.build("bert"), KeyDropout(target="*.intermediate"))
