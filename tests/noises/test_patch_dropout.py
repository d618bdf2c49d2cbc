import copy

import pytest
import torch
import torch.nn.functional as F
import torchvision
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from timm.models._features import FeatureGetterNet

import torchdrop as td
from tests import families
from tests.helpers import assert_same, record_calls, step
from tests.noises.test_kept_rows import IMAGE_MODELS, timm_vit
from torchdrop.noises.patch_dropout import keep_patches

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
GRID = {"image_size": 16, "patch_size": 4, "intermediate_size": 24, **SIZES}
# Each model, and how many tokens it has beside its 16 patches.
MODELS = {
    "vit": (lambda: families.build("vit", dropout=0), 1),
    "deit": (lambda: hf.DeiTForImageClassification(hf.DeiTConfig(**GRID)), 2),
    "dinov2 with registers": (
        lambda: hf.Dinov2WithRegistersModel(hf.Dinov2WithRegistersConfig(**GRID)),
        5,
    ),
    "clip": (lambda: hf.CLIPVisionModel(hf.CLIPVisionConfig(**GRID)), 1),
    "siglip": (lambda: hf.SiglipVisionModel(hf.SiglipVisionConfig(**GRID)), 0),
    "timm": (timm_vit, 1),
    "timm with registers": (lambda: timm_vit(reg_tokens=2, no_embed_class=True), 3),
    "timm with its own": (lambda: timm_vit(patch_drop_rate=0.5), 1),
    "timm with mean pooling": (lambda: timm_vit(class_token=False, global_pool="avg"), 0),
    "torchvision": (IMAGE_MODELS["torchvision vit"], 1),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_first_layer_gets_the_special_tokens_and_a_share_of_the_placed_patches(name):
    build, extra = MODELS[name]
    model, x = build().train(), torch.randn(8, 3, 16, 16)
    with td.apply(model, td.PatchDropout()) as handle:
        calls = record_calls(model.get_submodule(handle.sites[0].path))
    td.apply(model, td.PatchDropout(0.75))
    model.eval()(x)
    model.train()(x)
    (whole, _), (kept, _) = calls
    assert (whole.shape[1], kept.shape[1]) == (extra + 16, extra + 4)
    assert_same(kept[:, :extra], whole[:, :extra])
    distance, place = torch.cdist(kept[:, extra:], whole[:, extra:]).min(-1)
    assert distance.max() < 1e-2
    assert (place.diff() > 0).all()
    assert len(place.unique(dim=0)) > 4


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(0, 3), st.integers(1, 20), st.floats(0, 0.99))
def test_each_patch_is_as_likely_to_stay(extra, patches, p):
    torch.manual_seed(0)
    places = torch.arange(extra + patches).expand(2000, -1)[..., None]
    kept = keep_patches(places, extra, p)
    count = max(1, round(patches * (1 - p)))
    shares = kept.flatten().bincount(minlength=extra + patches) / 2000
    assert shares.tolist() == pytest.approx([1] * extra + [count / patches] * patches, abs=0.05)


@pytest.mark.parametrize("order", [1, -1])
def test_patches_go_even_if_layer_drop_skips_the_first_layer(order):
    model = timm_vit()
    calls = record_calls(model.norm)
    td.apply(model, [td.PatchDropout(0.5), td.LayerDrop(0.999)][::order])
    model(torch.randn(2, 3, 16, 16))
    assert calls[0][0].shape[1] == 9


def test_timms_checkpointing_changes_no_gradient():
    model = timm_vit()
    checkpointed = copy.deepcopy(model)
    checkpointed.set_grad_checkpointing()
    batch, steps = {"x": torch.randn(4, 3, 16, 16), "labels": torch.arange(4) % 3}, []
    for one in (model, checkpointed):
        td.apply(one, "patchdropout+droppath:p=0.5+rdrop", loss_fn=F.cross_entropy)
        steps.append([step(one, batch, seed) for seed in (0, 1)])
    assert_same(*steps)


def test_a_target_names_the_first_layer_of_a_model_that_cuts_its_own_patches():
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 8))
    model.cls_token, x = torch.nn.Parameter(torch.zeros(1, 1, 8)), torch.randn(3, 9, 4)
    td.apply(model, td.PatchDropout(0.5, target="1"))
    kept = model(x)
    assert kept.shape[1] == 5
    assert_same(kept[:, 0], model.eval()(x)[:, 0])


def test_only_the_image_encoder_of_clip_is_touched():
    config = hf.CLIPConfig(text_config=SIZES | {"intermediate_size": 24}, vision_config=GRID)
    (site,) = td.apply(hf.CLIPModel(config), td.PatchDropout()).sites
    assert site.path.startswith("vision_model")


@pytest.mark.parametrize(
    "build",
    [
        IMAGE_MODELS["timm swin"],
        IMAGE_MODELS["timm eva"],
        lambda: FeatureGetterNet(timm_vit(), 1),
        lambda: torch.nn.Sequential(FeatureGetterNet(timm_vit(), 1)),
        lambda: torch.nn.Sequential(hf.Dinov2Backbone(hf.Dinov2Config(**GRID))),
        lambda: hf.BeitModel(hf.BeitConfig(**GRID, use_relative_position_bias=True)),
        lambda: hf.ViTForMaskedImageModeling(hf.ViTConfig(**GRID, encoder_stride=4)),
        lambda: hf.SegformerModel(hf.SegformerConfig()),
        lambda: torchvision.models.SwinTransformer([2, 2], 8, [2, 2], [2, 2], [4, 4]),
    ],
)
def test_a_model_that_needs_the_grid_is_refused(build):
    with pytest.raises(td.TorchdropError, match=r"cannot remove patches.*TokenDropout"):
        td.apply(build(), td.PatchDropout())


@pytest.mark.parametrize("family", ["bert", "resnet"])
def test_a_model_without_patches_is_refused(family):
    with pytest.raises(td.TorchdropError, match="no Transformer over image patches"):
        td.apply(families.build(family), td.PatchDropout())


def test_timms_feature_maps_are_refused_in_a_model_of_ones_own():
    class OwnHead(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = timm_vit()

        def forward(self, x, as_maps):
            return self.encoder.get_intermediate_layers(x, reshape=as_maps)[0]

    model, x = OwnHead(), torch.randn(2, 3, 16, 16)
    td.apply(model, td.PatchDropout(0.5))
    assert model(x, as_maps=False).shape[1] == 8
    with pytest.raises(td.TorchdropError, match="back on their grid"):
        model(x, as_maps=True)
