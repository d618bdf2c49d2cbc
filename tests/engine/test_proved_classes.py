"""Each class that gets a shortcut by default gives the plain form's loss, gradients and buffers."""

import copy
from importlib import import_module

import peft
import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
import transformers as hf
from torch import nn

import torchdrop as td
from tests import families
from tests.helpers import gradients, step
from torchdrop.engine.anatomy import origin
from torchdrop.tasks.images.cifar_resnet import (
    CifarResNetConfig,
    CifarResNetForImageClassification,
)

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 60, "intermediate_size": 24, "pad_token_id": 0}
CAUSAL = TEXT | {"num_key_value_heads": 1, "head_dim": 8, "bos_token_id": 1, "eos_token_id": 2}
IMAGE = SIZES | {"intermediate_size": 24, "image_size": 16, "patch_size": 4, "num_labels": 3}
STACKS = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 2, "attention_heads": 2, "ffn_dim": 24}.items()
} | {"d_model": 16, "vocab_size": 60, "pad_token_id": 0, "decoder_start_token_id": 0}
VIT = {"embed_dim": 16, "depth": 2, "num_heads": 2, "num_classes": 3}
STAGES = {"embedding_size": 8, "hidden_sizes": [8, 16, 16], "depths": [1, 1, 2], "num_labels": 3}


def from_config(auto, name, **settings):
    return lambda: auto.from_config(hf.AutoConfig.for_model(name, **settings))


def with_lora():
    return peft.get_peft_model(
        families.build("llama"), peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    )


def resnet(block):
    return torchvision.models.resnet.ResNet(block, [1] * 4, 3)


def of_torch_alone():
    layer = nn.TransformerEncoderLayer(16, 2, 24, batch_first=True, activation="gelu")
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.GroupNorm(2, 8)),
        *(nn.SiLU(), nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(4), nn.LeakyReLU(), nn.Flatten(2)),
        *(nn.Conv1d(8, 8, 1), nn.BatchNorm1d(8), nn.GELU(), nn.Sigmoid(), nn.RMSNorm(16)),
        *(nn.TransformerEncoder(layer, 2), nn.Flatten(), nn.Tanh(), nn.Linear(128, 3)),
    )


# By the kind of batch that they take.
MODELS = {
    "bert": {
        **{
            name: lambda name=name: families.build(name)
            for name in (*families.ENCODERS, "xlm-roberta")
        },
        **{
            name: from_config(hf.AutoModelForSequenceClassification, name, **TEXT, num_labels=3)
            for name in ("mpnet", "electra", "deberta-v2", "albert")
        },
    },
    "llama": {
        **{name: lambda name=name: families.build(name) for name in families.CAUSAL},
        **{
            name: from_config(hf.AutoModelForCausalLM, name, **CAUSAL)
            for name in ("mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "phi3", "gpt_neox")
        },
        "mixtral": from_config(hf.AutoModelForCausalLM, "mixtral", **CAUSAL, num_local_experts=2),
        "opt": from_config(
            hf.AutoModelForCausalLM, "opt", **TEXT, word_embed_proj_dim=16, ffn_dim=24
        ),
        "lora": with_lora,
    },
    "bart": {
        **{name: lambda name=name: families.build(name) for name in families.SEQ2SEQ},
        "gated t5": lambda: families.build("t5", is_gated_act=True, dense_act_fn="gelu_new"),
        **{
            name: from_config(hf.AutoModelForSeq2SeqLM, name, **STACKS)
            for name in ("marian", "mbart")
        },
    },
    "vit": {
        **{
            name: from_config(hf.AutoModelForImageClassification, name, **IMAGE)
            for name in ("vit", "dinov2")
        },
        **{
            f"resnet, {kind}": lambda kind=kind: hf.ResNetForImageClassification(
                hf.ResNetConfig(**STAGES, layer_type=kind)
            )
            for kind in ("basic", "bottleneck")
        },
        "cifar resnet": lambda: CifarResNetForImageClassification(CifarResNetConfig(**STAGES)),
    },
    "images": {
        "timm vit": lambda: timm.models.VisionTransformer(
            16, 4, **VIT, drop_path_rate=0.1, init_values=0.5
        ),
        "timm eva": lambda: timm.models.Eva(16, 4, **VIT, use_rot_pos_emb=True),
        "timm swin": lambda: timm.models.SwinTransformer(
            16, 2, embed_dim=8, depths=(2, 2), num_heads=(2, 2), window_size=4, num_classes=3
        ),
        "timm convnext": lambda: timm.models.ConvNeXt(
            depths=(1, 1, 1, 1), dims=(8, 8, 8, 8), patch_size=1, num_classes=3, ls_init_value=0.5
        ),
        **{
            f"timm resnet, {block.__name__}": lambda block=block: timm.models.ResNet(
                block, (1, 1, 1, 1), 3, channels=(8,) * 4, zero_init_last=False
            )
            for block in (timm.models.resnet.BasicBlock, timm.models.resnet.Bottleneck)
        },
        "torchvision vit": lambda: torchvision.models.VisionTransformer(16, 4, 2, 2, 16, 24),
        "torchvision resnet": lambda: resnet(torchvision.models.resnet.BasicBlock),
        "torchvision bottlenecks": lambda: resnet(torchvision.models.resnet.Bottleneck),
        "torch": of_torch_alone,
    },
}
CASES = [(kind, name) for kind, models in MODELS.items() for name in models]


def build(kind, name):
    torch.manual_seed(0)
    model = MODELS[kind][name]().train()
    for parameter in model.parameters():  # a head that starts at zero would hide everything
        if not parameter.any():
            nn.init.normal_(parameter, std=0.1)
    return model


def batch_and_loss(kind, name):
    batch = families.batch("vit" if kind == "images" else kind, 8)
    if kind != "images":
        return batch, None
    argument = "input" if name == "torch" else "x"
    return {argument: batch["pixel_values"], "labels": batch["labels"]}, F.cross_entropy


@pytest.mark.filterwarnings("ignore:Feature dropout found no")
@pytest.mark.parametrize(("kind", "name"), CASES)
def test_an_accelerators_steady_step_gives_the_plain_form(kind, name, monkeypatch):
    monkeypatch.setattr("torchdrop.engine.patching.masks.has_fast_path", lambda _: False)
    for module in ("placement", "patching.intercept"):
        monkeypatch.setattr(f"torchdrop.engine.{module}.WITHOUT_FUSED_DROPOUT", ())
    model, results = build(kind, name), []
    batch, loss_fn = batch_and_loss(kind, name)
    for shortcuts in (None, False):
        twin, spec = copy.deepcopy(model), "dropout:p=0.2+featuredropout:p=0.3+moredrop"
        td.apply(twin, spec, loss_fn=loss_fn, shortcuts=shortcuts)
        twin(**batch)
        results.append(step(twin, batch))
    torch.testing.assert_close(*results, rtol=2e-3, atol=2e-4)


@pytest.mark.parametrize(("kind", "name"), CASES)
def test_the_shortcuts_give_the_plain_form(kind, name, monkeypatch):
    monkeypatch.setattr("torchdrop.engine.patching.common_start.FEWEST_WEIGHTS", 0)
    model = build(kind, name)
    assert [type(m).__name__ for m in model.modules() if not origin.is_proved(m)] == []
    batch, loss_fn = batch_and_loss(kind, name)
    # Dropout inside a branch would draw for other rows in the two forms.
    for spec in ("dropout:p=0+droppath:p=0.5,by_depth=false+moredrop", "moredropl:p=0.5"):
        results = []
        for shortcuts in (None, False):
            twin = copy.deepcopy(model)
            td.apply(twin, spec, loss_fn=loss_fn, shortcuts=shortcuts)
            results.append((step(twin, batch), dict(twin.named_buffers())))
        torch.testing.assert_close(*results, rtol=2e-3, atol=2e-4)


def test_no_class_is_listed_that_these_models_lack():
    classes = {type(m) for case in CASES for m in build(*case).modules()}
    untested = origin.proved_classes() - {(cls.__module__, cls.__name__) for cls in classes}
    # The list also covers the oldest libraries that torchdrop supports, and so does this test.
    assert [(at, name) for at, name in untested if hasattr(import_module(at), name)] == []


def test_a_patch_that_is_used_again_follows_what_changes_between_steps():
    model, batch = families.build("bert"), families.batch("bert")
    twin, changes = copy.deepcopy(model), []
    for one, shortcuts in (model, None), (twin, False):
        handle = td.apply(one, "featuredropout:p=[0:0.1,1:0.6]+rdrop", shortcuts=shortcuts)
        layer, found = one.bert.encoder.layer[1], [step(one, batch) for _ in range(2)]
        handle.progress = 0.5
        found.append(step(one, batch))
        handle.strength = 0.5
        found.append(step(one, batch))
        layer.eval()
        found.append(step(one, batch))
        one.classifier.forward = lambda x, head=one.classifier: 2 * F.linear(x, head.weight)
        found.append(step(one, batch))
        changes.append(found)
    torch.testing.assert_close(*changes)
    assert len({loss.item() for loss, _ in changes[0]}) == 5


def test_calls_that_share_a_patch_are_each_recomputed_on_their_own_inputs():
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 0, 1], [0, 1, 2, 3, 4, 0, 1, 2, 3]])
    ids, found = families.batch("llama", 1)["input_ids"], []
    for checkpoints in (False, True):
        model = families.build("llama", use_cache=False)
        if checkpoints:
            model.activation_checkpointing_enable()
        td.apply(model, "droppath:p=0.5,by_depth=false")
        torch.manual_seed(0)
        losses = [
            model(ids, position_ids=row[None], labels=ids).loss for row in positions.repeat(2, 1)
        ]
        found.append(gradients(model, sum(losses)))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize(("family", "spec"), [("bart", "unidrop"), ("bert", "droppath:p=0.5")])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_may_be_turned_on_after_some_steps(family, spec, reentrant):
    model, batch = families.build(family), families.batch(family)
    td.apply(model, spec)
    wanted = [step(model, batch) for _ in range(3)][-1]
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    torch.testing.assert_close(step(model, batch), wanted)
