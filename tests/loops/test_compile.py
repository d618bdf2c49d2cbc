import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchdrop as td
from tests import families
from tests.helpers import assert_same, gradients, step, zero_share
from torchdrop.engine.torch_internals import COMPILES_PATCHES


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def test_inductor_compiles_both_passes_and_the_noise_stays_random():
    model, batch = families.build("bert", num_hidden_layers=1), families.batch("bert")
    expected = model.eval()(**batch).logits
    handle = td.apply(model.train(), td.UniDrop(structure=0.3), td.MoReDrop())
    compiled, sub_losses = torch.compile(model), set()
    for _ in range(6):
        output = compiled(**batch)
        assert gradients(model, output.loss).keys() == dict(model.named_parameters()).keys()
        assert_same(output.logits, expected)
        sub_losses.add(handle.metrics["sub_loss"])
    assert len(sub_losses) == 6


@pytest.mark.parametrize(
    ("family", "spec"),
    [
        ("llama", "unidrop:structure=1e-9+drophead+rdrop"),
        ("vit", "droppath:p=0.5,skip_rows=false+dropconnect+cutout+worstcasedrop:candidates=2"),
        ("bart", "dropout:p=0.2+mixout+moredrop:stop_gradient=true"),
        ("resnet", "spatialdropout+moredrop"),
    ],
)
def test_a_compiled_step_equals_an_eager_one_and_stops_compiling(family, spec, monkeypatch):
    graphs = []

    def backend(graph, _inputs):
        # A real backend lowers the graph, so function modes do not meet its calls a second time.
        def run(*inputs):
            with torch._C.DisableTorchFunction():
                return graph.forward(*inputs)

        graphs.append(graph)
        return run

    # Compiled code draws its masks with torch's own dropout, so the eager side must too.
    monkeypatch.setattr("torchdrop.engine.patching.masks.has_fast_path", lambda _: False)
    depth = {"num_hidden_layers": 1, "decoder_layers": 1, "depths": [1, 1, 1]}
    model, batch = families.build(family, **depth), families.batch(family)
    td.apply(model, spec)
    compiled = torch.compile(model, backend=backend)
    for seed in range(3):
        (loss, grads), expected = step(compiled, batch, seed), step(model, batch, seed)
        assert_same((loss, {k.removeprefix("_orig_mod."): v for k, v in grads.items()}), expected)
    count = len(graphs)
    step(compiled, batch, seed=2)
    assert len(graphs) == count > 0


def test_a_model_that_breaks_the_graph_compiles_pass_by_pass_and_follows_its_schedule():
    from torch._dynamo.testing import CompileCounterWithBackend

    model, batch = families.build("bert", num_hidden_layers=1), families.batch("bert", size=64)
    if COMPILES_PATCHES:  # an older torch goes pass by pass in any case
        model.bert.pooler.register_forward_hook(lambda *_: torch._dynamo.graph_break())
    spec = "dropout:p=[0:0.1,1:0.8]" + "+droppath:p=[0:0.5,1:0.1]" * COMPILES_PATCHES
    handle, counts = td.apply(model, spec), []
    backend, outputs = CompileCounterWithBackend("aot_eager"), []
    compiled = torch.compile(model, backend=backend)
    for progress in range(8):
        handle.progress = progress / 7
        outputs.append(compiled(**batch, output_hidden_states=True).hidden_states[0])
        counts.append(backend.frame_count)
    assert counts[3] == counts[-1] > COMPILES_PATCHES
    assert zero_share(outputs[-1:]) == pytest.approx(0.8, abs=0.02)


def _whole(model, backend):
    return torch.compile(model, backend=backend)


def _in_place(model, backend):
    model.compile(backend=backend)
    return model


def _one_part(model, backend):
    model[0].compile(backend=backend)
    return model


def _inside_a_function(model, backend):
    return torch.compile(lambda *args, **kwargs: model(*args, **kwargs), backend=backend)


class Block(nn.Linear):
    def forward(self, x):
        return super().forward(x).relu().to(x.device).view(x.shape[0], -1)


@pytest.mark.parametrize("way", [_whole, _in_place, _one_part, _inside_a_function])
@pytest.mark.parametrize("applied_first", [True, False])
def test_every_way_to_compile_keeps_the_method_and_compiles(way, applied_first):
    graphs, batch = [], {"input": torch.randn(4, 6), "labels": torch.arange(4) % 3}

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph.forward

    model = nn.Sequential(Block(6, 8), nn.Dropout(0.5), nn.Linear(8, 3))
    compiled = None if applied_first else way(model, backend)
    handle = td.apply(model, td.MoReDrop(), loss_fn=F.cross_entropy)
    compiled = compiled or way(model, backend)
    for _ in range(2):
        loss = compiled(**batch).loss
        loss.backward()
        assert loss == handle.metrics["loss"] != handle.metrics["dense_loss"]
    assert graphs
    handle.remove()
    assert compiled(batch["input"]).shape == (4, 3)


def test_inference_compiles_as_one_graph():
    model, x = nn.Sequential(*families.mlp(0.3)), torch.randn(4, 6)
    td.apply(model, td.MoReDrop(), loss_fn=F.cross_entropy)
    with torch.no_grad():
        assert torch.equal(
            torch.compile(model.eval(), fullgraph=True, backend="eager")(x), model(x)
        )


@pytest.mark.parametrize("applied_first", [False, True])
def test_a_graph_for_an_untouched_model_is_not_used_for_one_with_a_method(applied_first):
    torch._dynamo.config.skip_nnmodule_hook_guards = True  # as in a new process
    plain, model = (nn.Sequential(nn.Linear(4, 512), nn.Dropout(0.0)) for _ in range(2))
    call, x = torch.compile(lambda one, x: one(x), backend="eager"), torch.ones(4, 4)
    if applied_first:
        td.apply(model, "dropout:p=0.5")
    assert zero_share([call(plain, x)]) == 0
    if not applied_first:
        td.apply(model, "dropout:p=0.5")
    assert zero_share([call(model, x)]) == pytest.approx(0.5, abs=0.05)
