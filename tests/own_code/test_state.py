"""Models that keep state, or hand values on beside their outputs."""

import copy

import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn

import torchdrop as td
from tests.helpers import assert_same, step

GLOBAL_PENALTIES = []


class Penalised(nn.Module):
    def __init__(self, where):
        super().__init__()
        self.where, self.kept = where, {"penalties": []}

    def forward(self, x):
        penalties = GLOBAL_PENALTIES if self.where == "global" else self.kept["penalties"]
        penalties.append(x.relu().mean())
        return x.relu()


def vit(where):
    torch.manual_seed(0)
    model = timm.models.VisionTransformer(8, 4, embed_dim=8, depth=2, num_heads=2, num_classes=3)
    mlp = model.blocks[1].mlp
    mlp.act = Penalised(where)
    GLOBAL_PENALTIES.clear()
    return model, GLOBAL_PENALTIES if where == "global" else mlp.act.kept["penalties"]


@pytest.mark.parametrize("where", ["attribute", "global", "function"])
def test_a_module_of_ones_own_in_a_library_layer_sees_every_row_once(where):
    found = []
    for skip_rows in (True, False):
        model, penalties = vit(where)
        if where == "function":
            act, model.blocks[1].mlp.act = model.blocks[1].mlp.act, nn.ReLU()
            model.blocks[1].mlp.act.forward = act.forward
        td.apply(model, td.DropPath(0.5, skip_rows=skip_rows))
        model(torch.randn(16, 3, 8, 8))
        found.append(list(penalties))
    assert len(found[0]) == 1
    assert_same(*found)


@pytest.mark.parametrize("where", ["attribute", "global"])
def test_the_trial_of_a_shortcut_that_was_asked_for_leaves_nothing_behind(where):
    model, penalties = vit(where)
    td.apply(model, td.DropPath(0.5), shortcuts=True)
    model(torch.randn(16, 3, 8, 8))
    assert len(penalties) == 1 and penalties[0].isfinite()
    assert "computes kept rows" in td.inspect(model)


def test_inspect_names_the_class_that_keeps_rows_from_being_skipped():
    assert "Penalised needs shortcuts=True" in td.inspect(vit("global")[0], td.DropPath())


def test_a_layer_that_is_skipped_in_its_first_pass_leaves_no_side_output():
    model, penalties = vit("attribute")
    td.apply(model, td.LayerDrop(0.999))
    model(torch.randn(4, 3, 8, 8))
    assert penalties == []


class TwoTasks(nn.Module):
    """Its first module is torch's own, and is called in two states."""

    def __init__(self):
        super().__init__()
        self.stem, self.drop, self.head = nn.Conv2d(3, 8, 3), nn.Dropout(1e-9), nn.Linear(8, 3)

    def forward(self, x):
        logits = 0
        for self.stem.dilation in ((1, 1), (2, 2)):
            logits = logits + self.head(self.drop(self.stem(x).mean((2, 3))))
        return logits


def test_with_nothing_dropped_there_is_no_gap():
    model = TwoTasks()
    handle = td.apply(model, td.MoReDrop(), loss_fn=F.cross_entropy)
    model(torch.randn(8, 3, 8, 8), labels=torch.zeros(8).long())
    assert handle.metrics["gap"] == pytest.approx(0, abs=1e-5)


class Body(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.calls = nn.Linear(4, 8), 0

    def forward(self, x, penalties):
        self.calls += 1
        x = self.linear(x)
        if penalties is not None:
            penalties.append(x.square().mean())
        return x


class WithPenalty(nn.Module):
    def __init__(self, has_penalty):
        super().__init__()
        self.body, self.head, self.has_penalty = Body(), nn.Linear(8, 3), has_penalty

    def forward(self, x, labels):
        penalties = [] if self.has_penalty else None
        logits = self.head(self.body(x, penalties))
        return td.Result(F.cross_entropy(logits, labels) + sum(penalties or ()), logits)


@pytest.mark.parametrize("has_penalty", [False, True])
def test_moredropl_runs_the_backbone_again_only_for_its_side_outputs(has_penalty):
    model = WithPenalty(has_penalty)
    handle = td.apply(model, td.MoReDropL(1e-9))
    step(model, {"x": torch.randn(5, 4), "labels": torch.arange(5) % 3})
    assert handle.metrics["gap"] == pytest.approx(0, abs=1e-5)
    assert model.body.calls == 1 + has_penalty


def test_shortcuts_is_a_boolean():
    with pytest.raises(td.TorchdropError, match="shortcuts must be True, False or None"):
        td.apply(TwoTasks(), td.MoReDrop(), shortcuts="yes")


class Recurrent(nn.Module):
    """It carries a hidden state, and a running mean that it writes in place."""

    def __init__(self):
        super().__init__()
        self.rnn, self.drop, self.head = nn.LSTM(4, 4), nn.Dropout(1e-9), nn.Linear(4, 3)
        self.hidden = None
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, x):
        x, hidden = self.rnn(x, self.hidden)
        self.hidden = tuple(h.detach() for h in hidden)
        self.mean.data.lerp_(x.detach().mean((0, 1)), 0.5)
        return self.head(self.drop(x[-1] - 5 * self.mean))


@pytest.mark.parametrize("spec", ["moredrop", "rdrop", "worstcasedrop", "consistency"])
def test_every_pass_starts_from_the_same_state_and_a_step_moves_it_once(spec):
    model = Recurrent()
    plain = copy.deepcopy(model)
    handle = td.apply(model, spec, loss_fn=F.cross_entropy)
    for _ in range(3):
        x, labels = torch.randn(5, 6, 4), torch.arange(6) % 3
        model(x, labels=labels).loss.backward()
        assert_same(handle.metrics["loss"], F.cross_entropy(plain(x), labels).item())
        assert_same((model.hidden, model.mean), (plain.hidden, plain.mean))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 8), nn.Linear(8, 3)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return self.head(self.body(x)) * self.calls


def test_code_around_a_shared_backbone_moves_its_state_once():
    model = Counting()
    handle = td.apply(model, "moredropl:p=0", loss_fn=F.cross_entropy)
    for count in (1, 2, 3):
        model(torch.randn(6, 4), labels=torch.arange(6) % 3)
        assert model.calls == count
        assert handle.metrics["gap"] == 0


def test_added_dropout_passes_over_a_layer_that_only_lends_its_weights():
    class Lending(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.lent, self.last = nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 3)

        def forward(self, x):
            return self.last(self.first(x) @ self.lent.weight)

    assert [site.path for site in td.apply(Lending(), td.Dropout(0.1)).sites] == ["last"]
