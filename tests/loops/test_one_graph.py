"""A step that is compiled whole, or traced as a CUDA graph would capture it, draws afresh."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import torchdrop as td
from tests import families
from tests.helpers import assert_same, snapshot, step
from torchdrop.engine.torch_internals import COMPILES_PATCHES

needs_one_graph = pytest.mark.skipif(not COMPILES_PATCHES, reason="this torch compiles each pass")
# A graph computes a skipped layer, whose own noise then takes draws that an eager step does not.
UNIDROP = "unidrop:structure=1e-9"


@pytest.fixture(autouse=True)
def _as_on_an_accelerator(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr("torchdrop.engine.patching.masks.has_fast_path", lambda _: False)


class Graphs(list):
    """A backend that keeps torch's own kernels, so that a seed gives the masks of an eager step."""

    def __call__(self, graph, _inputs):
        def run(*inputs):
            with torch._C.DisableTorchFunction():  # as lowering the graph would
                return graph.forward(*inputs)

        self.append(graph)
        return run


def build(family, dropout=0.1):
    if family != "marian":
        depth = {"num_hidden_layers": 1, "decoder_layers": 1, "depths": [1, 1, 2]}
        return families.build(family, dropout, **depth), families.batch(family)
    each = {"layers": 1, "attention_heads": 2, "ffn_dim": 24}
    sizes = {f"{side}_{k}": v for side in ("encoder", "decoder") for k, v in each.items()}
    ids = {"vocab_size": families.VOCAB, "pad_token_id": 0, "decoder_start_token_id": 0}
    config = hf.MarianConfig(d_model=16, dropout=dropout, init_std=0.2, **ids, **sizes)
    return hf.MarianMTModel(config).train(), families.batch("bart")


def state_after(model, forward, batch, seed):
    torch.manual_seed(seed)
    loss = forward(**batch).loss
    model.zero_grad()
    loss.backward()
    grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return loss.detach(), grads, dict(model.named_buffers()), td.handle_of(model).metrics


@needs_one_graph
@pytest.mark.parametrize(
    ("family", "dropout", "spec"),
    [
        ("bert", 0.1, f"{UNIDROP}+moredrop"),
        ("bert", 0.1, "moredropl:p=0.3"),
        ("llama", 0.1, "dropout:p=0.2+tokendropout+droppath:p=0.5+rdrop"),
        ("llama", 0, "layerdrop:p=0.5"),
        ("marian", 0.1, f"{UNIDROP}+simcut:p=0.3"),
        ("marian", 0.1, "moredropl:p=0.3"),
        ("vit", 0.1, f"{UNIDROP}+patchdropout+droppath:p=0.5"),
        ("resnet", 0, "dropblock:p=0.3+droppath:p=0.5+moredrop"),
        ("resnet", 0, "layerdrop:p=0.5"),
    ],
)
def test_one_graph_takes_the_eager_steps(family, dropout, spec):
    (model, batch), graphs = build(family, dropout), Graphs()
    td.apply(model, spec)
    twin, before = copy.deepcopy(model), None
    compiled, losses = torch.compile(model, fullgraph=True, backend=graphs), set()
    for seed in range(7):
        got = state_after(model, compiled, batch, seed)
        assert_same(got, state_after(twin, twin, batch, seed))
        losses.add(float(got[0]))
        before = before or snapshot(model)
    assert len(graphs) == 1
    assert len(losses) > (1 if "layerdrop" in spec else 6)
    assert snapshot(model) == before


def share_of_zeros(x):
    return float(x.eq(0).float().mean())


@needs_one_graph
@pytest.mark.parametrize(
    ("family", "spec"),
    [
        ("bert", "dropout:p=[0:0,1:0.8]+unidrop:feature=[0:0,1:0.2],structure=[0:0,1:0.2]"),
        ("resnet", "dropblock:p=[0:0,1:0.8],block_size=3,target=resnet.embedder.pooler"),
    ],
)
def test_one_graph_follows_a_schedule(family, spec):
    (model, _), graphs = build(family), Graphs()
    batch, handle = families.batch(family, size=48), td.apply(model, spec)
    compiled, shares = torch.compile(model, fullgraph=True, backend=graphs), []
    for handle.progress in (0, 0, 0.25, 0.5, 1):
        shares.append(share_of_zeros(compiled(**batch, output_hidden_states=True).hidden_states[0]))
    kept = [(1 - share) / (1 - shares[0]) for share in shares]
    assert kept == pytest.approx([1, 1, 0.8, 0.6, 0.2], abs=0.03)
    assert len(graphs) == 1


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(6, 8), nn.Linear(8, 3)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return self.head(F.dropout(self.body(x), 0.3, self.training))


def counting(spec):
    model = Counting()
    handle = td.apply(model, spec, loss_fn=F.cross_entropy)
    return model, handle, {"x": torch.randn(4, 6), "labels": torch.arange(4) % 3}


@needs_one_graph
@pytest.mark.parametrize(
    ("spec", "by_handle"), [("moredrop", False), ("moredrop", True), ("moredropl", False)]
)
def test_a_function_around_the_model_is_one_graph_after_an_eager_step(spec, by_handle):
    (model, handle, batch), graphs = counting(spec), Graphs()

    def loss():
        if by_handle:
            return handle.loss(lambda: F.cross_entropy(model(batch["x"]), batch["labels"]))
        return model(**batch).loss

    compiled = torch.compile(loss, fullgraph=True, backend=graphs)
    with pytest.raises(Exception, match="The first step checks the model in Python"):
        compiled()
    loss()
    for seed in range(3):
        torch.manual_seed(seed)
        wanted = loss()
        torch.manual_seed(seed)
        assert_same(compiled(), wanted)
    assert len(graphs) == 1
    assert model.calls == 7


@needs_one_graph
def test_a_module_that_is_swapped_later_still_gets_its_noise():
    model, _, batch = counting("dropout:p=0.9,target=body")
    compiled = torch.compile(lambda: model(**batch).logits, backend=Graphs())
    for _ in range(2):
        model(**batch)
        compiled()
        model.body = nn.Linear(6, 8)
    seen = []
    model.head.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    compiled()
    assert share_of_zeros(seen[-1]) > 0.7


@needs_one_graph
def test_checkpointing_is_one_graph_with_the_same_gradients():
    (model, batch), found = build("bert"), []
    td.apply(model, "unidrop+droppath:p=0.5+moredrop")
    twin = copy.deepcopy(model)
    twin.activation_checkpointing_enable()
    for one in (model, twin):
        step(one, batch)
        found.append(step(torch.compile(one, fullgraph=True, backend="aot_eager"), batch))
    assert_same(*found)


def traced(model, batch):
    """The operations of one step, which run again without any Python code of the model's."""
    parameters = [p for p in model.parameters() if p.requires_grad]

    def loss_and_gradient():
        loss = model(**batch).loss
        return loss, torch.autograd.grad(loss, parameters, materialize_grads=True)[0]

    # As in a capture, transformers must not look into its masks.
    with mock.patch("transformers.masking_utils.is_tracing", lambda *_: True):
        return loss_and_gradient, make_fx(loss_and_gradient)()


@pytest.mark.parametrize(
    ("family", "dropout", "spec"),
    [
        ("bert", 0, "layerdrop:p=0.5"),
        ("bert", 0.1, f"{UNIDROP}+droppath:p=0.5,skip_rows=true+moredrop"),
        ("marian", 0.1, "dropout:p=0.3+moredrop"),
        ("vit", 0.1, "moredropl:p=0.5"),
        ("resnet", 0, "dropblock:p=0.3+rdrop"),
    ],
)
def test_each_replay_of_a_trace_draws_afresh(family, dropout, spec):
    model, batch = build(family, dropout)
    twin = copy.deepcopy(model)
    for one, written in (model, spec), (twin, spec.replace("rows=true", "rows=false")):
        td.apply(one, written)
        step(one, batch)
    (_, replay), (eager, _), losses = traced(model, batch), traced(twin, batch), set()
    for seed in range(6):
        torch.manual_seed(seed)
        wanted = eager()
        torch.manual_seed(seed)
        assert_same(replay(), wanted)
        losses.add(wanted[0].item())
    assert len(losses) > 1


def test_a_trace_holds_no_mask_from_numpy(monkeypatch):
    monkeypatch.undo()
    model, batch = nn.Sequential(nn.Linear(4, 4096), nn.Dropout(0.5)), torch.ones(4, 4)
    td.apply(model.requires_grad_(False), "dropout:p=0.5")
    model(batch)
    for replay in (
        make_fx(model)(batch),
        torch.jit.trace(lambda x: model(x), batch, check_trace=False),
    ):
        assert share_of_zeros(replay(batch) * replay(batch)) == pytest.approx(0.75, abs=0.02)


def test_a_replay_follows_a_schedule():
    model, batch = nn.Sequential(nn.Linear(4, 4096), nn.Dropout(0.5)), torch.ones(4, 4)
    handle = td.apply(model, "dropout:p=[0:0.1,1:0.7]")
    model(batch)
    replay = make_fx(model)(batch)
    for handle.progress, rate in (0, 0.1), (0.5, 0.4), (1, 0.7):
        assert share_of_zeros(replay(batch)) == pytest.approx(rate, abs=0.02)


REFUSED = [
    ("bert", "moredrop:single_pass=true", r"MoReDrop\(single_pass=True\) draws in Python"),
    ("bert", "worstcasedrop", "WorstCaseDrop"),
    ("vit", "patchdropout:p=[0:0.1,1:0.5]", "PatchDropout changes the shapes"),
]


@pytest.mark.parametrize(
    ("family", "spec", "cause"), [*REFUSED, ("bert", "consistency:align=true", "stores 'mean'")]
)
def test_a_trace_that_would_repeat_itself_is_refused(family, spec, cause):
    model, batch = build(family)
    td.apply(model, spec)
    with pytest.raises(td.TorchdropError, match="The first step checks"):
        traced(model, batch)
    step(model, batch)
    before = snapshot(model)
    with pytest.raises(td.TorchdropError, match=cause):
        traced(model, batch)
    assert snapshot(model) == before


def test_a_models_own_layerdrop_is_refused_unless_ours_replaces_it():
    model, batch = families.build("bart", encoder_layerdrop=0.2), families.batch("bart")
    with td.apply(model, "dropout:p=0.1"):
        step(model, batch)
        with pytest.raises(td.TorchdropError, match=r"Add td\.LayerDrop"):
            traced(model, batch)
    td.apply(model, "layerdrop:p=0.5")
    step(model, batch)
    replay = traced(model, batch)[1]
    assert replay()[0] != replay()[0]


@needs_one_graph
@pytest.mark.parametrize(("family", "spec", "cause"), REFUSED)
def test_what_cannot_be_one_graph_is_refused_by_name(family, spec, cause):
    model, batch = build(family)
    td.apply(model, spec)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    step(compiled, batch)
    with pytest.raises(Exception, match=cause):
        step(compiled, batch)


@needs_one_graph
def test_a_compiled_function_warns_of_a_schedule_that_is_never_advanced():
    model, _, batch = counting("dropconnect:p=[0:0,1:0.5]")
    model(**batch)
    with pytest.warns(td.TorchdropWarning, match="progress has not been set"):
        torch.compile(lambda: model(**batch).loss, fullgraph=True, backend="eager")()
