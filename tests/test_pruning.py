import subprocess
import sys

import pytest
import timm
import torch
import torchvision
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import torchdrop as td
from tests import families
from tests.helpers import assert_same, snapshot
from tests.loops.test_frameworks import with_lora

TEXT = {"vocab_size": 60, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
OTHERS = {
    "gemma3": lambda: hf.Gemma3ForCausalLM(
        hf.Gemma3TextConfig(
            **TEXT,
            num_key_value_heads=1,
            num_hidden_layers=4,
            sliding_window=3,
            layer_types=["sliding_attention"] * 2 + ["full_attention"] * 2,
        )
    ),
    "dinov2": lambda: hf.Dinov2ForImageClassification(
        hf.Dinov2Config(**TEXT, num_hidden_layers=4, num_labels=3, image_size=16, patch_size=4)
    ),
    "uneven t5": lambda: families.build("t5", num_layers=6, num_decoder_layers=4),
    "uneven bart": lambda: families.build("bart", encoder_layers=4, decoder_layers=2),
}


def cases():
    for family in (*families.TRANSFORMERS, "resnet"):
        yield family, families.build(family), families.batch(family)
    for name, build in OTHERS.items():
        yield name, build(), families.batch({"gemma3": "llama", "dinov2": "vit"}.get(name, "t5"))


def test_pruned_models_load_in_plain_transformers_with_the_same_outputs(tmp_path):
    for name, model, batch in cases():
        td.apply(model, td.LayerDrop(0.5))
        small = td.prune(model).eval()
        assert small.num_parameters() < model.num_parameters()
        small.save_pretrained(tmp_path / name)
        prompt = batch.get("input_ids", torch.zeros(1))[:1]
        text = small.generate(prompt, max_new_tokens=4) if small.can_generate() else None
        torch.save(
            (batch, small(**batch).logits.detach(), prompt, text), tmp_path / name / "case.pt"
        )
    script = """
import pathlib, sys, torch, transformers
sys.modules["torchdrop"] = None
for folder in pathlib.Path(sys.argv[1]).iterdir():
    name = transformers.AutoConfig.from_pretrained(folder).architectures[0]
    batch, logits, prompt, text = torch.load(folder / "case.pt")
    model, info = getattr(transformers, name).from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), info
    torch.testing.assert_close(model(**batch).logits, logits)
    assert text is None or model.generate(prompt, max_new_tokens=4).equal(text)
    print(folder.name)
"""
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert set(done.stdout.splitlines()) == {path.name for path in tmp_path.iterdir()}, done.stderr


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(2, 9), st.floats(0.05, 0.7))
def test_it_is_the_sub_model_with_evenly_spaced_layers(depth, keep):
    model, batch = families.build("bert", num_hidden_layers=depth).eval(), families.batch("bert")
    small = td.prune(model, keep)
    count = max(1, int(keep * depth + 0.5))
    assert small.config.num_hidden_layers == count
    layers = model.bert.encoder.layer
    model.bert.encoder.layer = nn.ModuleList(layers[i * depth // count] for i in range(count))
    assert_same(small(**batch).logits, model(**batch).logits)


def test_the_model_keeps_its_layers_and_methods_and_the_copy_has_none():
    model = families.build("llama")
    handle = td.apply(model, td.LayerDrop(0.5))
    before = snapshot(model)
    small = td.prune(model)
    assert snapshot(model) == before
    assert td.handle_of(model) is handle
    assert not any(module._forward_pre_hooks for module in small.modules())
    assert not set(map(id, small.parameters())) & set(map(id, model.parameters()))


@pytest.mark.parametrize(
    "build",
    [
        lambda depth: timm.models.VisionTransformer(16, 4, embed_dim=8, depth=depth, num_heads=2),
        lambda depth: torchvision.models.VisionTransformer(16, 4, depth, 2, 8, 16),
    ],
)
def test_the_weights_fit_a_shallower_model_of_the_same_library(build):
    small, fresh, x = td.prune(build(4)).eval(), build(2).eval(), torch.randn(2, 3, 16, 16)
    fresh.load_state_dict(small.state_dict())
    assert_same(fresh(x), small(x))


@pytest.mark.parametrize(("depth", "period"), [(4, 2), (12, 6)])
def test_each_kind_of_attention_keeps_its_share(depth, period):
    kinds = (["sliding_attention"] * (period - 1) + ["full_attention"]) * (depth // period)
    sizes = TEXT | {"num_key_value_heads": 1, "num_hidden_layers": depth, "sliding_window": 2}
    small = td.prune(hf.Gemma3ForCausalLM(hf.Gemma3TextConfig(**sizes, layer_types=kinds))).eval()
    assert sorted(small.config.layer_types * 2) == sorted(kinds)
    ids = torch.full((2, 30), 5)
    ids[1, 0] = 6  # beyond the reach of the sliding windows
    first, second = small(ids).logits[:, -1]
    assert not first.equal(second)


def test_layers_that_change_the_shape_stay():
    small = td.prune(torchvision.models.resnet34(), 0.01).eval()
    assert [len(getattr(small, f"layer{i}")) for i in range(1, 5)] == [1] * 4
    assert small(torch.randn(1, 3, 32, 32)).shape == (1, 1000)


def swin():
    return hf.SwinModel(hf.SwinConfig(embed_dim=8, depths=[4], num_heads=[2]))


@pytest.mark.parametrize(
    ("build", "keep", "message"),
    [
        (families.mlp, 0.5, "no stack of layers"),
        (lambda: families.build("bert"), 0.95, "would remove nothing.*Lower keep"),
        (lambda: hf.AlbertModel(hf.AlbertConfig(**TEXT)), 0.5, "needs a list of several"),
        (lambda: families.build("bert"), 0, "no layer"),
        (lambda: families.build("bert"), 3, "keep"),
        (lambda: with_lora(families.build("llama"), "CAUSAL_LM"), 0.5, "merge_and_unload"),
        (swin, 0.5, "position of the layers"),
    ],
)
def test_what_cannot_be_pruned_is_refused(build, keep, message):
    with pytest.raises(td.TorchdropError, match=message):
        td.prune(build(), keep)
