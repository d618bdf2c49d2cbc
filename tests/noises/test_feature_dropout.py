import pytest
import torch

import torchdrop as td
from tests import families
from tests.helpers import assert_same, record_calls, record_outputs, step, zero_share

# Written out by hand for each family: its Q/K/V projections, the linear layer that takes the
# feed-forward activation, and the head.
PLACES = {
    "bert": (("query", "key", "value"), ("0.output.dense", "1.output.dense"), "classifier"),
    "roberta": (("query", "key", "value"), ("0.output.dense", "1.output.dense"), "out_proj"),
    "distilbert": (("q_lin", "k_lin", "v_lin"), ("lin2",), ".classifier"),
    "modernbert": (("Wqkv",), ("mlp.Wo",), "classifier"),
    "gpt2": (("c_attn",), ("mlp.c_proj",), "lm_head"),
    "llama": (("q_proj", "k_proj", "v_proj"), ("down_proj",), "lm_head"),
    "t5": ((".q", ".k", ".v"), (".wo",), "lm_head"),
    "bart": (("q_proj", "k_proj", "v_proj"), ("fc2",), "lm_head"),
    "vit": (("q_proj", "k_proj", "v_proj"), ("fc2",), "classifier"),
}
RATES = {"attention": 0.15, "activation": 0.25, "qkv": 0.35, "output": 0.45}


def modules(model, suffixes):
    found = [module for path, module in model.named_modules() if f".{path}".endswith(suffixes)]
    assert found
    return found


def build(family, dropout, **settings):
    model = families.build(family, dropout, **settings)
    for module in model.modules():  # so that every zero is a dropped value
        for name, child in module.named_children():
            if isinstance(child, torch.nn.ReLU):
                setattr(module, name, torch.nn.Tanh())
    for name, parameter in model.named_parameters():
        if name.endswith("bias") or not parameter.all():
            parameter.data.normal_(std=0.1)
    if family == "distilbert":  # its head calls a ReLU of its own
        model.pre_classifier.bias.data += 20
    return model


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("own", [0, 0.5])
@pytest.mark.parametrize("family", families.TRANSFORMERS)
def test_each_position_drops_at_its_rate_in_place_of_the_models(family, own, autocast):
    model = build(family, own, attention="eager")
    qkv, activation, head = PLACES[family]
    projected = [record_outputs(module) for module in modules(model, qkv)]
    activated = [record_calls(module) for module in modules(model, activation)]
    (pooled,) = [record_calls(module) for module in modules(model, head)]
    td.apply(model, td.FeatureDropout(**RATES))
    batch = families.batch(family, size=192)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        output = model(**batch, output_attentions=True)

    for outputs in projected:
        assert zero_share(outputs) == pytest.approx(RATES["qkv"], abs=0.02)
    for calls in activated:
        assert zero_share([calls[0][0]]) == pytest.approx(RATES["activation"], abs=0.02)
    assert zero_share([pooled[0][0]]) == pytest.approx(RATES["output"], abs=0.03)
    weights = [w for name in output if name.endswith("attentions") for w in output[name]]
    assert len(weights) == families.LAYERS * (3 if family in families.SEQ2SEQ else 1)
    for layer in weights:  # every query sees the first key, whatever the mask
        assert zero_share([layer[..., 0]]) == pytest.approx(RATES["attention"], abs=0.03)


@pytest.mark.parametrize("family", families.TRANSFORMERS)
def test_fused_attention_drops_as_the_eager_kind_does(family):
    results = []
    for kernel in ("eager", "sdpa"):
        model = families.build(family, attention=kernel)
        td.apply(model, td.FeatureDropout(**RATES))
        results.append(step(model, families.batch(family)))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


def test_queries_keys_and_values_have_separate_masks():
    model = families.build("gpt2", dropout=0)
    fused = record_outputs(model.transformer.h[0].attn.c_attn)
    td.apply(model, td.FeatureDropout(0.5))
    model(**families.batch("gpt2", size=64))
    query, key, value = fused[0].eq(0).chunk(3, dim=-1)
    assert (query & key & value).float().mean() == pytest.approx(0.125, abs=0.02)


def test_the_models_other_dropout_stays():
    model = families.build("roberta", dropout=0.2)
    first_use = record_calls(model.classifier.dense)
    residual = record_outputs(model.roberta.encoder.layer[0].output.dropout)
    td.apply(model, td.FeatureDropout(0.6))
    model(**families.batch("roberta", size=256))
    assert zero_share([first_use[0][0]]) == pytest.approx(0.2, abs=0.02)
    assert zero_share(residual) == pytest.approx(0.2, abs=0.02)


def test_it_keeps_its_positions_from_dropout_in_either_order():
    methods, results = [td.Dropout(0.5), td.FeatureDropout(0.1)], []
    for ordered in (methods, methods[::-1]):
        model = families.build("bert", dropout=0)
        calls = record_calls(model.classifier)
        handle = td.apply(model, ordered)
        results.append(step(model, families.batch("bert", size=256)))
        assert zero_share([calls[0][0]]) == pytest.approx(0.1, abs=0.02)
        assert not any(site.path.endswith("self.dropout") for site in handle.sites)
    assert_same(*results)


def test_a_kernel_that_hides_its_weights_is_handed_the_rate():
    import transformers as hf
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    rates = []

    def kernel(*args, dropout, **kwargs):
        rates.append(dropout)
        return sdpa_attention_forward(*args, dropout=0.0, **kwargs)

    hf.AttentionInterface.register("opaque", kernel)
    model = families.build("llama", dropout=0, attention="opaque")
    td.apply(model, td.FeatureDropout(0.25))
    model(**families.batch("llama"))
    assert rates == [0.25] * families.LAYERS


def test_a_missing_position_is_a_warning_unless_it_was_asked_for():
    with pytest.warns(td.TorchdropWarning, match="no attention weights"):
        td.apply(families.mlp(), td.FeatureDropout())
    with pytest.raises(td.TorchdropError, match="was given qkv="):
        td.apply(families.mlp(), td.FeatureDropout(qkv=0.1))
    assert td.apply(families.mlp(), td.FeatureDropout(0, output=0.2)).sites[0].path == "3"
