import copy
import pickle
from collections import Counter

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

import torchdrop as td
from scripts.sweep import checks, zoo
from tests import families
from tests.helpers import (
    IMAGE_NOISES,
    NOISES,
    apply_then_move,
    assert_same,
    gradients,
    record_calls,
    record_outputs,
    step,
    zero_share,
)
from tests.own_models import Gpt, Recurrent, Translator

pytestmark = pytest.mark.filterwarnings("ignore:enable_nested_tensor")


def ids(*shape):
    return torch.randint(families.VOCAB, shape)


@pytest.mark.parametrize("objective", ["moredrop", "rdrop", "fraternal", "eld", "worstcasedrop"])
@pytest.mark.parametrize("noise", [*NOISES, *IMAGE_NOISES])
def test_each_noise_works_under_each_objective(noise, objective):
    family = "resnet" if noise in IMAGE_NOISES else "bert"
    model, batch = families.build(family, dropout=0), families.batch(family)
    handle = apply_then_move(model, noise, objective)
    regularizers = []
    for seed in range(3):
        _, grads = step(model, batch, seed)
        assert all(grad.isfinite().all() for grad in grads.values())
        regularizers.append(abs(handle.metrics["regularizer"]))
    assert max(regularizers) > 1e-6


RESNETS = {
    "torchvision": lambda: torchvision.models.resnet18(num_classes=3),
    "timm": lambda: timm.create_model("resnet18", num_classes=3, zero_init_last=False),
    "transformers": lambda: families.build("resnet"),
}


@pytest.mark.parametrize("spec", ["droppath:p=0.5+moredrop", "dropblock+moredrop", "moredropl"])
@pytest.mark.parametrize("source", RESNETS)
def test_the_papers_resnet_rows_work_on_unmodified_models(source, spec):
    model, x, y = RESNETS[source](), torch.randn(6, 3, 64, 64), torch.arange(6) % 3
    plain = copy.deepcopy(model)
    expected = plain(x)
    handle = td.apply(model, spec, loss_fn=F.cross_entropy)
    output = model(x, labels=y)
    assert gradients(model, output.loss).keys() == dict(model.named_parameters()).keys()
    assert handle.metrics["gap"] != 0
    assert_same(output.logits, getattr(expected, "logits", expected))
    assert_same(dict(model.named_buffers()), dict(plain.named_buffers()))


@pytest.mark.parametrize("fused", [False, True])
def test_a_hand_written_gpt_is_understood_but_for_its_embedding(fused):
    model, x = Gpt(fused), ids(64, 12)
    with pytest.raises(td.TorchdropError, match=r"TokenDropout\(target='"):
        td.apply(model, td.UniDrop())
    activated = record_calls(model.tower[0].shrink)
    methods = [td.UniDrop(0.2, data=0), td.TokenDropout(target="letters"), td.MoReDrop()]
    handle = td.apply(model, *methods)
    kinds = Counter(site.kind for site in handle.sites)
    assert kinds == dict.fromkeys(["attention", "qkv", "activation", "layer"], 3) | {
        "output": 1,
        "token zeroing": 1,
    }
    logits, loss = model(x, x.roll(-1, 1))
    assert loss.item() == handle.metrics["loss"]
    assert zero_share([activated[0][0]]) == 0
    assert zero_share([activated[1][0]]) == pytest.approx(0.2, abs=0.02)
    assert_same(logits, model.eval()(x)[0])


def test_hard_coded_attention_dropout_is_replaced_on_both_paths():
    results, x = [], ids(4, 12)
    for fused in (False, True):
        torch.manual_seed(0)
        model = Gpt(fused)
        td.apply(model, td.FeatureDropout(0.3))
        results.append(gradients(model, model(x, x)[1]))
    assert_same(*results)


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("spec", NOISES)
def test_every_site_fires_in_torchs_own_transformer(spec, batch_first):
    model, src, tgt = Translator(0.0, batch_first), ids(8, 8), ids(8, 8)
    with torch.no_grad():
        expected = model.eval()(src, tgt)
    handle = apply_then_move(model.train(), spec, "moredrop", loss_fn=F.cross_entropy)
    gaps = []
    for _ in range(3):  # a site that did not fire would warn, and so fail
        model(src, tgt, labels=tgt).loss.backward()
        gaps.append(handle.metrics["gap"])
    assert any(gaps)
    with torch.no_grad():
        assert torch.equal(model.eval()(src, tgt), expected)
        with handle.noisy():
            assert any(not torch.allclose(model(src, tgt), expected) for _ in range(3))


def test_multi_head_attention_drops_at_its_rates():
    attention = nn.MultiheadAttention(16, 2, dropout=0.6, batch_first=True)
    nn.init.eye_(attention.out_proj.weight)
    x = torch.randn(256, 6, 16)
    with td.apply(attention, td.FeatureDropout(0, attention=0.25)):
        _, weights = attention(x, x, x, average_attn_weights=False)
    assert zero_share([weights]) == pytest.approx(0.25, abs=0.02)
    with td.apply(attention, td.FeatureDropout(0, qkv=0.35)):
        # With one key, the output is that key's value.
        values, _ = attention(x[:, :1], x[:, 1:2], x[:, 1:2], need_weights=False)
    assert zero_share([values]) == pytest.approx(0.35, abs=0.03)


def test_time_first_sequences_are_dropped_by_example():
    model = Translator(0.0)
    branches = record_outputs(model.transformer.encoder.layers[0].linear2)
    embedded = record_outputs(model.src_embedding)
    td.apply(model, td.DropPath(0.5, by_depth=False), td.TokenDropout(0.9, keep=0.5))
    model(ids(20, 200), ids(3, 200))
    gone = branches[0].eq(0).all(-1)
    assert torch.equal(gone.any(0), gone.all(0))
    assert embedded[0].eq(0).all(-1).any(0).float().mean() == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize(
    "noise",
    [
        td.Dropout(0.3),
        td.Dropout(0.3, target="embedding"),
        td.TokenDropout(0.5),
        td.DropConnect(0.3, target="lstm"),
        td.SpatialDropout(0.3, target="embedding"),
    ],
)
def test_an_lstm_takes_noise_and_stays_whole(noise):
    model, x = Recurrent(), ids(8, 6)
    expected = model(x)
    handle = td.apply(model, noise, td.MoReDrop(), loss_fn=F.cross_entropy)
    output = model(x, labels=torch.arange(8) % 3)
    assert gradients(model, output.loss).keys() == dict(model.named_parameters()).keys()
    assert handle.metrics["gap"] != 0
    assert_same(output.logits, expected)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same(twin.eval()(x), expected)


SAMPLE = ["albert", "bloom", "gemma2", "mixtral", "mobilebert", "opt", "pegasus", "wav2vec2"]


@pytest.mark.parametrize(
    "name", [*(f"transformers/{name}" for name in SAMPLE), "timm/test_vit", "torchvision/vit"]
)
def test_a_sample_of_the_sweep_works(name):
    trial = checks.Trial(zoo.build(name))
    assert trial.layers and trial.is_transformer
    for check in checks.CHECKS.values():
        verdict, reason = checks.verdict(check, trial)
        assert verdict == "works", reason


def test_the_sweep_catches_a_noise_that_misses_a_layer(monkeypatch):
    find = td.FeatureDropout.find_sites
    monkeypatch.setattr(td.FeatureDropout, "find_sites", lambda *args: find(*args)[1:])
    verdict, reason = checks.verdict(checks.unidrop, checks.Trial(zoo.build("transformers/bert")))
    assert (verdict, reason) == ("silently wrong", "no attention dropout in bert.encoder.layer.0")
