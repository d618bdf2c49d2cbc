"""The modules before the first noise run once a step, with the result of running them twice."""

import copy

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchdrop as td
from tests import families
from tests.helpers import assert_same, gradients, record_calls, record_outputs, step


@pytest.fixture(autouse=True)
def share_small_layers_too(monkeypatch):
    monkeypatch.setattr("torchdrop.engine.patching.common_start.FEWEST_WEIGHTS", 0)


def check_against_whole_passes(model, spec, x, y, shortcuts=None):
    """``handle.loss`` shares nothing."""
    whole = copy.deepcopy(model)
    td.apply(model, spec, loss_fn=F.cross_entropy, shortcuts=shortcuts)
    handle = td.apply(whole, spec)

    def result():
        logits = whole(x)
        return td.Result(F.cross_entropy(logits, y), logits)

    for seed in (0, 1):
        torch.manual_seed(seed)
        loss = model(x, labels=y).loss
        ours = (loss.detach(), gradients(model, loss), model.state_dict())
        torch.manual_seed(seed)
        loss = handle.loss(result).loss
        assert_same(ours, (loss.detach(), gradients(whole, loss), whole.state_dict()))


@pytest.mark.parametrize(
    "objective", ["moredrop", "moredrop:stop_gradient=true", "rdrop", "worstcasedrop", "eld"]
)
def test_a_resnets_early_stages_run_once(objective):
    torch.manual_seed(0)
    model = torchvision.models.resnet.ResNet(torchvision.models.resnet.BasicBlock, [1] * 4, 3)
    x, y = torch.randn(4, 3, 40, 40, dtype=torch.double), torch.arange(4) % 3
    check_against_whole_passes(model.double(), f"dropblock:p=0.3+{objective}", x, y)
    early, late = record_calls(model.layer2[0].conv1), record_calls(model.layer4[0].conv1)
    model(x, labels=y)
    assert len(early) == len(late) - 1


def test_the_token_embeddings_run_once_unless_tokens_are_removed():
    for spec, count in (("moredrop", 1), ("tokendropout+moredrop", 2)):
        model = families.build("bert")
        calls = record_calls(model.bert.embeddings.word_embeddings)
        td.apply(model, spec)
        step(model, families.batch("bert"))
        assert len(calls) == count


class Sampler(nn.Module):
    def forward(self, x):
        return x + torch.empty_like(x).exponential_()


class Net(nn.Module):
    def __init__(self, quirk):
        super().__init__()
        self.quirk, self.first, self.second = quirk, nn.Linear(6, 8), nn.Linear(8, 8)
        self.middle = Sampler() if quirk == "samples" else nn.ReLU(inplace=True)
        self.drop, self.head = nn.Dropout(0.3, inplace=quirk == "drops in place"), nn.Linear(8, 3)

    def later(self, x):
        return self.drop(self.second(x)).tanh()

    def forward(self, x):
        if self.quirk == "writes to its input":
            x = x.clone().mul_(2)
        x = self.first(x)
        side = x * 1
        if self.quirk == "adds in place":
            x += 1
        x = self.middle(x)
        if self.quirk in ("checkpoints", "checkpoints re-entrantly"):
            return self.head(checkpoint(self.later, x, use_reentrant=self.quirk != "checkpoints"))
        return self.head(self.later(x) + side)


@pytest.mark.parametrize(
    "quirk",
    [
        *(None, "writes to its input", "adds in place", "drops in place"),
        *("checkpoints", "checkpoints re-entrantly", "samples"),
    ],
)
def test_unusual_code_gives_the_result_of_whole_passes(quirk):
    for spec in ["rdrop"] + ["moredrop"] * (quirk != "samples"):
        check_against_whole_passes(Net(quirk), spec, torch.randn(5, 6), torch.arange(5) % 3, True)


def test_a_hook_inside_an_early_module_runs_in_each_pass():
    model = nn.Sequential(nn.Sequential(nn.Linear(6, 8), nn.Tanh()), nn.Dropout(), nn.Linear(8, 3))
    seen = record_outputs(model[0][0])
    td.apply(model, td.RDrop(), loss_fn=F.cross_entropy)
    model(torch.randn(5, 6), labels=torch.arange(5) % 3)
    assert len(seen) == 2
