"""Small models as people write them, built at random. Each noise must do what was asked of it."""

import copy
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

import torchdrop as td
from tests.helpers import assert_same, record_calls, record_outputs, step

WIDTH, HEADS, P = 8, 2, 0.3


@dataclass(frozen=True)
class Design:
    input_is_time_first: bool = False
    blocks_are_time_first: bool = False
    mixer: str = "attention"
    dropout: str = "module"
    side_output: str | None = None
    shares_a_block: bool = False
    is_square: bool = False
    """Whether the batch has as many examples as positions."""


DESIGNS = st.builds(
    Design,
    st.booleans(),
    st.booleans(),
    st.sampled_from(["attention", "heads first", "torch", "convolution", "gru", "pooling alone"]),
    st.sampled_from(["module", "rate", "keep", "rate by hand", "keep by hand", "doubled"]),
    st.sampled_from([None, "list", "attribute"]),
    st.booleans(),
    st.booleans(),
)


class Attention(nn.Module):
    """Batch first inside, with its weights as [B, H, T, T] or as [H * B, T, T]."""

    def __init__(self, design):
        super().__init__()
        self.design, self.num_heads = design, HEADS
        self.qkv, self.proj = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        turn = self.design.blocks_are_time_first
        x = x.transpose(0, 1) if turn else x
        q, k, v = (t.unflatten(2, (HEADS, -1)).transpose(1, 2) for t in self.qkv(x).chunk(3, -1))
        if self.design.mixer == "heads first":
            q, k, v = (t.transpose(0, 1).flatten(0, 1) for t in (q, k, v))
        y = (q @ k.mT).softmax(-1) @ v
        if self.design.mixer == "heads first":
            y = y.unflatten(0, (HEADS, -1)).transpose(0, 1)
        y = y.transpose(1, 2).flatten(2)
        return self.proj(y.transpose(0, 1) if turn else y)


class Block(nn.Module):
    def __init__(self, design, penalties):
        super().__init__()
        self.design, self.penalties, self.norm = design, penalties, nn.LayerNorm(WIDTH)
        self.mixer = {
            "torch": lambda: nn.MultiheadAttention(WIDTH, HEADS),
            "convolution": lambda: nn.Conv1d(WIDTH, WIDTH, 3, padding=1),
            "gru": lambda: nn.GRU(WIDTH, WIDTH),
            "pooling alone": nn.Identity,
        }.get(design.mixer, lambda: Attention(design))()
        self.fc1, self.fc2 = nn.Linear(WIDTH, 16), nn.Linear(16, WIDTH)
        self.drop = nn.Dropout(0.2) if design.dropout == "module" else None
        self.dropout_prob = {"keep": 0.8, "doubled": 0.1}.get(design.dropout.split()[0], 0.2)

    def mix(self, h):
        if isinstance(self.mixer, Attention | nn.Identity):
            return self.mixer(h)
        h = h if self.design.blocks_are_time_first else h.transpose(0, 1)
        if self.design.mixer == "convolution":
            h = self.mixer(h.permute(1, 2, 0)).permute(2, 0, 1)
        else:
            h = self.mixer(*[h] * (3 if self.design.mixer == "torch" else 1))[0]
        return h if self.design.blocks_are_time_first else h.transpose(0, 1)

    def dropped(self, h):
        if self.drop is not None:
            return self.drop(h)
        kind, p = self.design.dropout, self.dropout_prob
        p = 1 - p if kind.startswith("keep") else 2 * p if kind == "doubled" else p
        if not kind.endswith("by hand"):
            return F.dropout(h, p, self.training)
        return h * (torch.rand_like(h) >= p) / (1 - p) if self.training and p else h

    def forward(self, x):
        x = x + self.mix(self.norm(x))
        h = self.fc1(x).sigmoid()
        if self.design.side_output == "list":
            self.penalties.append(h.square().mean())
        elif self.design.side_output == "attribute":
            self.activity = h
        return x + self.fc2(self.dropped(h))


class Model(nn.Module):
    def __init__(self, design):
        super().__init__()
        self.design, self.penalties, self.calls = design, [], 0
        self.words, self.head = nn.Embedding(50, WIDTH), nn.Linear(WIDTH, 3)
        self.blocks = nn.ModuleList(Block(design, self.penalties) for _ in range(2))

    def forward(self, ids, labels):
        design = self.design
        self.penalties.clear()
        self.calls += 1
        x = self.words(ids)
        x = x if design.input_is_time_first == design.blocks_are_time_first else x.transpose(0, 1)
        for block in [*self.blocks, *self.blocks[: design.shares_a_block]]:
            x = block(x)
        logits = self.head(x.mean(int(not design.blocks_are_time_first)))
        loss = F.cross_entropy(logits, labels) + sum(self.penalties)
        if design.side_output == "attribute":
            loss = loss + self.blocks[1].activity.mean()
        return Output(loss=loss, logits=logits)


class Output(dict):
    __getattr__ = dict.get


def build(design):
    torch.manual_seed(0)
    rows, steps = (24, 24) if design.is_square else (32, 6)
    ids = torch.randint(50, (rows, steps))
    batch = {"ids": ids.T if design.input_is_time_first else ids, "labels": torch.arange(rows) % 3}
    return Model(design), batch


def check(masks, names, drawn):
    """The masks, with the examples first, drop ``P`` and change along the ``drawn`` axes alone."""
    masks = torch.stack(masks)
    assert float(masks.float().mean()) == pytest.approx(P, abs=0.12)
    varying = (bool((masks != masks.narrow(i + 1, 0, 1)).any()) for i in range(len(names)))
    assert {name for name, does in zip(names, varying, strict=True) if does} == set(drawn)


AXES = ("example", "position", "feature")
MEASURED = {
    "droppath:by_depth=false": ("blocks.1.fc2", ["example"]),
    "spatialdropout:target=blocks.1.fc2": ("blocks.1.fc2", ["example", "feature"]),
    "tokendropout:keep=0,protect=0": ("words", ["example", "position"]),
}
seeded = settings(max_examples=15, deadline=None, derandomize=True)


@pytest.mark.parametrize("spec", MEASURED)
@seeded
@given(DESIGNS)
@example(Design(True, True, "attention", is_square=True))
@example(Design(False, True, "pooling alone", is_square=True))
@example(Design(True, False, "pooling alone"))
def test_a_noise_drops_along_its_own_axes_from_the_first_pass_on(spec, design):
    (model, batch), (path, drawn) = build(design), MEASURED[spec]
    td.apply(model, f"{spec},p={P}")
    outputs, masks = record_outputs(model.get_submodule(path)), []
    is_turned = design.input_is_time_first if path == "words" else design.blocks_are_time_first
    for _ in range(6):
        model(**batch)
        masks.append((outputs[-1].transpose(0, 1) if is_turned else outputs[-1]) == 0)
    check(masks, AXES, drawn)
    assert model.calls == 6


@seeded
@given(DESIGNS)
def test_token_dropout_leaves_whole_examples_alone_and_protects_their_ends(design):
    model, batch = build(design)
    td.apply(model, td.TokenDropout(0.99, keep=0.5))
    outputs = record_outputs(model.words)
    model(**batch)
    dropped = (outputs[-1] == 0).all(-1)
    dropped = dropped.T if design.input_is_time_first else dropped
    assert not dropped[:, [0, -1]].any()
    assert 0.15 < float(dropped.any(1).float().mean()) < 0.85


@seeded
@given(DESIGNS.filter(lambda design: design.mixer in ("attention", "heads first")))
def test_drop_head_drops_whole_heads_for_each_example(design):
    model, batch = build(design)
    calls = record_calls(model.blocks[1].mixer.proj)
    td.apply(model, td.DropHead(P))
    for _ in range(6):
        model(**batch)
    seen = (x.transpose(0, 1) if design.blocks_are_time_first else x for x, _ in calls[-6:])
    masks = [x.unflatten(2, (HEADS, -1)) == 0 for x in seen]
    check(masks, ("example", "position", "head", "feature"), ["example", "head"])


@seeded
@given(DESIGNS)
def test_dropout_has_the_rate_that_was_asked_for_and_none_has_no_noise(design):
    model, batch = build(design)
    dense = copy.deepcopy(model)
    seen = []
    model.blocks[1].fc2.register_forward_pre_hook(lambda _, args: seen.append(args[0] == 0))
    td.apply(model, td.Dropout(P))
    for _ in range(2):
        model(**batch)
        assert float(seen[-1].float().mean()) == pytest.approx(P, abs=0.04)
    assert len(seen) == model.calls == 2
    assert model.blocks[1].dropout_prob == dense.blocks[1].dropout_prob
    wanted = dense.eval()(**batch).loss
    td.apply(dense.train(), "none")
    assert_same(dense(**batch).loss, wanted)


NOISES = ["droppath:p=0.5", "dropout:p=0.2", "layerdrop:p=0.5", "tokendropout", "dropconnect"]
NOISES += ["mixout", "drophead", "unidrop", "featuredropout", "spatialdropout:target=fc1"]


@pytest.mark.filterwarnings("ignore::torchdrop.TorchdropWarning")
@settings(seeded, max_examples=40)
@example(Design(side_output="attribute"), "layerdrop:p=0.9")
@given(
    DESIGNS,
    st.sampled_from([f"{n}{o}" for n in NOISES for o in ("", "+moredrop")] + ["moredropl"] * 4),
)
def test_the_default_equals_the_plain_form_or_the_model_is_refused_by_name(design, spec):
    results = []
    for shortcuts in (None, False):
        model, batch = build(design)
        try:
            td.apply(model, spec, shortcuts=shortcuts)
        except td.TorchdropError as error:
            assert "found no attention in Model" in str(error)
            return
        results.append([(step(model, batch, seed), len(model.penalties)) for seed in (0, 1)])
        assert all(penalty.isfinite() for penalty in model.penalties)
    assert_same(*results)
