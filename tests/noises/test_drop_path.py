import pytest
import timm
import torch
import torchvision
import transformers as hf

import torchdrop as td
from tests import families
from tests.helpers import assert_same, record_calls, record_outputs


def check_branch(seen, computed, p):
    """Each example has its whole branch dropped, or scaled."""
    gone = seen.flatten(1).eq(0).all(1)
    assert gone.float().mean() == pytest.approx(p, abs=0.07)
    assert_same(seen[~gone], computed[~gone] / (1 - p))
    return gone


@pytest.mark.parametrize(
    ("family", "paths"),
    [
        (
            "bert",
            ["bert.encoder.layer.2.attention.output.dense", "bert.encoder.layer.2.output.dense"],
        ),
        ("llama", ["model.layers.2.self_attn.o_proj", "model.layers.2.mlp.down_proj"]),
        ("bart", ["model.encoder.layers.2.fc2", "model.decoder.layers.2.encoder_attn.out_proj"]),
    ],
)
def test_each_branch_is_dropped_by_example_and_on_its_own(family, paths):
    model = families.build(family, dropout=0)
    branches = [model.get_submodule(path) for path in paths]
    records = [(record_outputs(branch), record_calls(branch)) for branch in branches]
    td.apply(model, td.DropPath(0.4, skip_rows=False))
    model(**families.batch(family, size=512))
    first, second = (check_branch(seen[0], calls[0][1], 0.4) for seen, calls in records)
    assert (first & second).float().mean() == pytest.approx(0.16, abs=0.05)


def test_a_dropped_resnet_branch_leaves_the_shortcut():
    model = torchvision.models.resnet18()
    calls = record_calls(model.layer4[1])
    td.apply(model, td.DropPath(0.5))
    with torch.no_grad():
        model(torch.randn(128, 3, 32, 32))
    given, output = calls[0]
    assert (given == output).flatten(1).all(1).float().mean() == pytest.approx(0.5, abs=0.13)


def test_the_rate_grows_linearly_with_depth():
    for by_depth, expected in ((True, [0, 0.15, 0.3]), (False, [0.3] * 3)):
        handle = td.apply(families.build("vit"), td.DropPath(0.3, by_depth=by_depth))
        assert [site.rate for site in handle.sites] == pytest.approx(sorted(expected * 2))


@pytest.mark.parametrize("own", [0.0, 0.8])
def test_it_replaces_the_models_own_drop_path(own):
    model = timm.models.VisionTransformer(
        16, 8, embed_dim=8, depth=2, num_heads=2, drop_path_rate=own
    )
    seen, computed = record_outputs(model.blocks[1].drop_path2), record_outputs(model.blocks[1].mlp)
    td.apply(model, td.DropPath(0.3))
    model(torch.randn(512, 3, 16, 16))
    check_branch(seen[0], computed[0], 0.3)


def test_a_flattened_branch_is_still_dropped_by_example():
    sizes = {"hidden_size": 8, "word_embed_proj_dim": 8, "ffn_dim": 16, "num_attention_heads": 2}
    model = hf.OPTForCausalLM(hf.OPTConfig(vocab_size=60, num_hidden_layers=1, **sizes))
    branch = model.model.decoder.layers[0].fc2
    seen, calls = record_outputs(branch), record_calls(branch)
    td.apply(model, td.DropPath(0.4, skip_rows=False))
    model(**families.batch("gpt2", size=512))
    check_branch(seen[0].view(512, -1), calls[0][1].view(512, -1), 0.4)


def test_a_block_without_a_shortcut_is_left_alone():
    model = torchvision.models.mobilenet_v2()
    blocks = {site.path.split(".")[1] for site in td.apply(model, td.DropPath()).sites}
    residual = [n for n, m in model.features.named_children() if getattr(m, "use_res_connect", 0)]
    assert blocks == set(residual)


def test_each_tower_has_its_own_depth():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    text, vision = sizes | {"num_hidden_layers": 2}, sizes | {"num_hidden_layers": 3}
    model = hf.CLIPModel(hf.CLIPConfig(text_config=text, vision_config=vision))
    sites = td.apply(model, td.DropPath(0.3)).sites
    for tower, expected in (("text", [0, 0.3]), ("vision", [0, 0.15, 0.3])):
        rates = [site.rate for site in sites if site.path.startswith(tower)]
        assert rates == pytest.approx(sorted(expected * 2))


def test_a_last_batch_of_one_row_leaves_inspect_as_it_was():
    model = families.build("vit")
    td.apply(model, td.DropPath(0.3))
    for size in (4, 1):
        model(**families.batch("vit", size=size))
    assert "masks" not in td.inspect(model)
