"""DropPath computes only the rows that it keeps, with the result of the masked form."""

import copy

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import torchdrop as td
from tests import families
from tests.helpers import assert_same, record_calls, record_outputs, step


def timm_vit(**options):
    sizes = {"embed_dim": 16, "depth": 3, "num_heads": 2, "num_classes": 3}
    return timm.models.VisionTransformer(16, 4, **sizes | options)


IMAGE_MODELS = {
    "timm vit": timm_vit,
    "timm vit, own drop path and layer scale": lambda: timm_vit(
        drop_path_rate=0.5, init_values=1e-5
    ),
    "timm eva": lambda: timm.models.Eva(
        16, 4, embed_dim=16, depth=2, num_heads=2, num_classes=3, use_rot_pos_emb=True
    ),
    "timm swin": lambda: timm.models.SwinTransformer(
        16, 2, embed_dim=8, depths=(2, 2), num_heads=(2, 2), window_size=4, num_classes=3
    ),
    "timm convnext": lambda: timm.models.ConvNeXt(
        depths=(1, 1, 1, 1), dims=(8, 8, 8, 8), patch_size=1, num_classes=3
    ),
    "torchvision vit": lambda: torchvision.models.VisionTransformer(16, 4, 2, 2, 16, 24),
}


def images(size):
    generator = torch.Generator().manual_seed(0)
    return {
        "x": torch.randn(size, 3, 16, 16, generator=generator),
        "labels": torch.arange(size) % 3,
    }


def both_forms(model, p=0.5, *others, **keywords):
    masked = copy.deepcopy(model)
    td.apply(model, td.DropPath(p, by_depth=False), *others, **keywords)
    td.apply(masked, td.DropPath(p, by_depth=False, skip_rows=False), *others, **keywords)
    return model, masked


def flops(model, batch):
    with FlopCounterMode(display=False) as counter:
        step(model, batch)
    return counter.get_total_flops()


def check(model, masked, batch):
    for seed in range(3):
        assert_same(step(model, batch, seed), step(masked, batch, seed))
    assert "masks" not in td.inspect(model)
    assert flops(model, batch) < 0.75 * flops(masked, batch)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", families.TRANSFORMERS)
def test_transformers_compute_less_for_the_same_loss_and_gradients(family, attention):
    model, masked = both_forms(families.build(family, dropout=0, attention=attention))
    batch = families.batch(family, size=16)
    for seed in range(3):
        assert_same(step(model, batch, seed), step(masked, batch, seed))
    assert flops(model, batch) < 0.75 * flops(masked, batch)
    # T5's attention hands the next layer a bias, which may hold each row's mask.
    assert "masks" not in td.inspect(model) or family == "t5"


@pytest.mark.parametrize("name", IMAGE_MODELS)
def test_image_models_compute_less_for_the_same_loss_and_gradients(name):
    torch.manual_seed(0)
    check(*both_forms(IMAGE_MODELS[name](), loss_fn=F.cross_entropy), images(16))


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.sampled_from(["bert", "llama", "bart"]),
    st.lists(st.tuples(st.integers(1, 6), st.integers(6, 8)), min_size=1, max_size=3),
    st.floats(0.05, 0.95),
)
def test_any_run_of_batch_shapes_and_any_rate_gives_the_masked_result(family, shapes, p):
    model, masked = both_forms(families.build(family, dropout=0), p)
    for seed, (size, length) in enumerate(shapes):
        batch = families.batch(family, size, length)
        torch.testing.assert_close(
            step(model, batch, seed), step(masked, batch, seed), rtol=1e-3, atol=1e-3
        )


def test_a_flattened_branch_beside_a_skipped_one_is_masked_by_example():
    sizes = {"hidden_size": 8, "word_embed_proj_dim": 8, "ffn_dim": 16, "num_attention_heads": 2}
    config = hf.OPTConfig(vocab_size=60, num_hidden_layers=2, dropout=0.0, **sizes)
    model, masked = both_forms(hf.OPTForCausalLM(config))
    assert_same(step(model, families.batch("gpt2", 8)), step(masked, families.batch("gpt2", 8)))
    assert "computes kept rows" in td.inspect(model)


def test_a_table_with_as_many_positions_as_the_batch_has_rows_is_not_taken_for_rows():
    model, masked = both_forms(IMAGE_MODELS["timm eva"](), loss_fn=F.cross_entropy)
    for size in (5, 16, 5):  # its rotary table has 16 positions
        assert_same(step(model, images(size)), step(masked, images(size)))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", ["bert", "llama", "bart"])
def test_checkpointing_gives_the_masked_result(family, reentrant):
    model, masked = both_forms(families.build(family, dropout=0), 0.5, td.RDrop())
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    batch = families.batch(family, size=8)
    assert_same(step(model, batch), step(masked, batch))
    assert "masks" not in td.inspect(model)


def test_timms_checkpointing_gives_the_masked_result():
    model, masked = both_forms(timm_vit(), loss_fn=F.cross_entropy)
    model.set_grad_checkpointing()
    assert_same(step(model, images(8)), step(masked, images(8)))
    assert "masks" not in td.inspect(model)


def test_a_compiled_model_gives_the_same_result():
    model = timm_vit(depth=1)
    compiled = copy.deepcopy(model)
    for one in (model, compiled):
        td.apply(one, td.DropPath(0.5), loss_fn=F.cross_entropy)
    compiled.compile(backend="aot_eager")
    for seed in range(3):
        assert_same(step(compiled, images(8), seed), step(model, images(8), seed))


def test_batch_norm_falls_back_to_masking_and_inspect_says_so():
    assert "masks: BatchNorm" in td.inspect(families.build("resnet"), td.DropPath())
    assert "kept rows" not in td.inspect(families.build("resnet"), td.DropPath())
    assert "computes kept rows" in td.inspect(timm_vit(), td.DropPath())


class Block(nn.Module):
    def __init__(self, quirk):
        super().__init__()
        self.quirk, self.norm = quirk, nn.LayerNorm(8)
        self.fc1, self.fc2 = nn.Linear(8, 16), nn.Linear(16, 8)
        self.register_buffer("peak", torch.zeros(()))
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        hidden = self.fc1(self.norm(x))
        side = hidden[:, :8] if self.quirk == "leaks" else 0
        if self.quirk == "centres":
            hidden = hidden - hidden.mean(0)
        if self.quirk == "observes":
            self.peak.copy_(hidden.detach().max())
        return x + self.fc2(hidden.relu()) + side


class Checkpointing(Block):
    def forward(self, x):
        return x + checkpoint(self.fc2, self.fc1(self.norm(x)), use_reentrant=False)


@pytest.mark.parametrize("quirk", [None, "centres", "leaks", "observes", "checkpoints"])
def test_a_users_own_layer_that_asks_skips_rows_only_if_that_changes_nothing(quirk):
    torch.manual_seed(0)
    block = Checkpointing if quirk == "checkpoints" else Block
    net = nn.Sequential(block(quirk), block(quirk), nn.Linear(8, 3))
    model, masked = both_forms(net, loss_fn=F.cross_entropy, shortcuts=True)
    batch = {"input": torch.randn(12, 8), "labels": torch.arange(12) % 3}
    for seed in (0, 1):  # the first pass shows where the examples are
        assert_same(step(model, batch, seed), step(masked, batch, seed))
    assert_same(model.state_dict(), masked.state_dict())
    assert model[0].calls == masked[0].calls
    assert ("computes kept rows" in td.inspect(model)) == (quirk is None)


@pytest.mark.parametrize("shortcuts", [None, True])
def test_a_hook_sees_every_row_unless_it_is_on_a_linear_layer_and_shortcuts_are_asked_for(
    shortcuts,
):
    model = timm_vit()
    td.apply(model, td.DropPath(0.5, by_depth=False), shortcuts=shortcuts)
    whole, inner = record_outputs(model.blocks[0].mlp), record_outputs(model.blocks[1].mlp.fc1)
    torch.manual_seed(0)
    model(images(32)["x"])
    assert [len(x) for x in whole] == [32]
    assert len(inner) == 1 and (len(inner[0]) < 24 if shortcuts else len(inner[0]) == 32)
    assert "masks: a hook" in td.inspect(model)


def test_a_cache_and_attention_weights_hold_every_row_when_they_are_asked_for():
    model, masked = both_forms(families.build("llama", dropout=0, attention="eager"))
    batch = families.batch("llama", size=8)
    for options in ({"use_cache": True}, {"output_attentions": True}, {"labels": None}):
        outputs = []
        for one in (model, masked):
            torch.manual_seed(0)
            output = one(**batch | options)
            cache = output.past_key_values
            keys = None if "output_attentions" in options else cache.layers[-1].keys
            outputs.append((output.logits, output.attentions, keys))
        assert_same(*outputs)


def test_a_mixture_of_experts_keeps_its_balancing_loss():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "vocab_size": 60}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = hf.MixtralConfig(**sizes, **heads, num_local_experts=4, output_router_logits=True)
    model, masked = both_forms(hf.MixtralForCausalLM(config))
    batch = families.batch("llama", size=8)
    assert_same(step(model, batch), step(masked, batch))
    assert "masks: a router" in td.inspect(model)
    assert "computes kept rows" in td.inspect(model)


@pytest.mark.parametrize(("skip_rows", "skips"), [(None, False), (True, True)])
def test_an_accelerator_skips_rows_only_if_asked(monkeypatch, skip_rows, skips):
    monkeypatch.setattr("torchdrop.engine.patching.masks.has_fast_path", lambda _: False)
    model = families.build("bert")
    td.apply(model, copy.deepcopy(td.DropPath(0.5, by_depth=False, skip_rows=skip_rows)))
    model(**families.batch("bert", 16))
    calls = record_calls(model.bert.encoder.layer[0].intermediate.dense)
    model(**families.batch("bert", 16))
    assert (len(calls[-1][0]) < 16) == skips
    assert ("an accelerator needs skip_rows=True" in td.inspect(model)) != skips
