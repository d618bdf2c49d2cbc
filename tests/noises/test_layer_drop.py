import pytest
import torch
import transformers as hf
from torch import nn

import torchdrop as td
from tests import families
from tests.helpers import assert_same, record_calls, step

ALWAYS = 0.999999


def first_weighted(module):
    return next(inner for inner in module.modules() if hasattr(inner, "weight"))


@pytest.mark.parametrize("family", families.TRANSFORMERS)
def test_a_skipped_layer_is_not_computed_and_the_rate_is_the_setting(family):
    model, batch = families.build(family, dropout=0), families.batch(family, size=1, length=4)
    handle = td.apply(model, td.LayerDrop(0.3))
    model(**batch)
    calls = [record_calls(first_weighted(model.get_submodule(site.path))) for site in handle.sites]
    with torch.no_grad():
        for _ in range(200):
            model(**batch)
    for layer in calls:
        assert 1 - len(layer) / 200 == pytest.approx(0.3, abs=0.11)
    assert 1 - sum(map(len, calls)) / 200 / len(calls) == pytest.approx(0.3, abs=0.06)


def test_a_skipped_layer_is_the_identity_and_gets_zero_gradients():
    model, batch = families.build("bert", dropout=0), families.batch("bert")
    shallow = families.build("bert", dropout=0)
    del shallow.bert.encoder.layer[2]
    td.apply(model, td.LayerDrop(ALWAYS, target="layer.2"))
    expected_loss, expected = step(shallow, batch)
    for _ in range(2):
        loss, grads = step(model, batch)
        assert_same(loss, expected_loss)
        assert len(grads) > len(expected)
        assert_same(grads, {k: expected.get(k, torch.zeros_like(g)) for k, g in grads.items()})


def test_the_two_views_toss_their_own_coins():
    model, batch = families.build("bert", dropout=0), families.batch("bert")
    handle = td.apply(model, td.LayerDrop(0.5, target="layer.0"), td.RDrop())
    differed = 0
    for _ in range(100):
        model(**batch)
        differed += handle.metrics["regularizer"] > 1e-6
    assert differed == pytest.approx(50, abs=15)


@pytest.mark.parametrize("family", families.TRANSFORMERS)
@pytest.mark.parametrize("asked", ["output_hidden_states", "output_attentions"])
def test_outputs_keep_their_structure(family, asked):
    def shapes(output):
        listed = {name: value for name, value in output.items() if isinstance(value, tuple)}
        return {name: [item.shape for item in value] for name, value in listed.items()}

    model, batch = families.build(family, attention="eager"), families.batch(family)
    expected = shapes(model(**batch, **{asked: True}))
    assert expected
    td.apply(model, td.LayerDrop(ALWAYS))
    for _ in range(2):
        assert shapes(model(**batch, **{asked: True})) == expected


@pytest.mark.parametrize("family", families.CAUSAL)
def test_a_cache_that_was_asked_for_is_whole(family):
    model, batch = families.build(family, dropout=0), families.batch(family)
    td.apply(model, td.LayerDrop(ALWAYS))
    skipped = model(**batch)
    cached = model(**batch, use_cache=True)
    assert skipped.past_key_values is None
    assert [cached.past_key_values.get_seq_length(i) for i in range(3)] == [9, 9, 9]
    assert_same(cached.logits, skipped.logits)


def _swin():
    config = hf.SwinConfig(
        image_size=32, embed_dim=8, depths=[2, 2], num_heads=[1, 2], window_size=2
    )
    return hf.SwinForImageClassification(config), (torch.randn(2, 3, 32, 32),)


def _wavlm():
    config = hf.WavLMConfig(
        **{"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2},
        **{"conv_dim": [8], "conv_stride": [4], "conv_kernel": [4], "intermediate_size": 16},
        num_conv_pos_embedding_groups=2,
    )
    return hf.WavLMForSequenceClassification(config), (torch.randn(2, 200),)


def _family(name):
    batch = families.batch(name)
    return families.build(name), batch


@pytest.mark.parametrize(
    ("make", "skippable"),
    [
        (lambda: _family("t5"), ["block.1", "block.2"] * 2),
        (_wavlm, ["layers.1", "layers.2"]),
        (_swin, ["blocks.0", "blocks.1"] * 2),
        (lambda: _family("resnet"), ["layers.0", "layers.1", "layers.1", "layers.1"]),
    ],
)
def test_layers_that_others_depend_on_are_never_skipped(make, skippable):
    model, inputs = make()
    handle = td.apply(model, td.LayerDrop(ALWAYS))
    assert [".".join(site.path.split(".")[-2:]) for site in handle.sites] == skippable
    for _ in range(2):
        output = model(**inputs) if isinstance(inputs, dict) else model(*inputs)
        assert output.logits.isfinite().all()


def test_a_target_that_changes_the_shape_is_never_skipped():
    model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2))
    x = torch.randn(3, 4)
    expected = model(x)
    td.apply(model, td.LayerDrop(ALWAYS, target="0"))
    with pytest.warns(td.TorchdropWarning, match="never skip '0'"):
        assert torch.equal(model(x), expected)


def test_it_replaces_the_models_own_layer_drop():
    model = families.build("bart", dropout=0, encoder_layerdrop=ALWAYS)
    calls = record_calls(model.model.encoder.layers[0].fc1)
    td.apply(model, td.LayerDrop(1e-9))
    for _ in range(3):
        model(**families.batch("bart"))
    assert len(calls) == 3


def test_compiled_steps_differ_from_each_other():
    torch.compiler.reset()
    model, batch = families.build("bert", dropout=0), families.batch("bert")
    td.apply(model, td.LayerDrop(0.5))
    expected = [step(model, batch, seed)[0] for seed in range(8)]
    compiled = torch.compile(model, backend="aot_eager")
    assert_same([step(compiled, batch, seed)[0] for seed in range(8)], expected)
    assert len({float(loss) for loss in expected}) > 2
