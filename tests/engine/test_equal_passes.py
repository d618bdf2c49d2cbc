"""Passes differ in their noise alone, whatever wraps or shares the model."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad

import torchdrop as td
from tests import families
from tests.helpers import assert_same, gradients, step

X, Y = torch.linspace(-2, 4, 48).view(8, 6), torch.arange(8) % 3


def test_packed_rows_have_no_gap_if_nothing_is_dropped():
    model, ids = families.build("llama", dropout=0), torch.randint(5, families.VOCAB, (1, 24))
    handle = td.apply(model, "layerdrop:p=1e-9+moredrop")
    model(input_ids=ids, labels=ids, position_ids=torch.arange(8).repeat(3)[None])
    assert handle.metrics["gap"] == pytest.approx(0, abs=1e-6)


def test_a_batch_whose_labels_are_all_ignored_has_no_loss_and_no_gradient():
    model = families.mlp(0.2)
    td.apply(model, "moredrop", loss_fn=F.cross_entropy)
    loss, grads = step(model, {"input": X, "labels": torch.full((8,), -100)})
    assert loss == 0 and grads and not any(grad.any() for grad in grads.values())


@pytest.mark.parametrize("spec", ["worstcasedrop", "moredrop", "rdrop"])
def test_update_bn_refills_the_running_statistics(spec):
    model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 3))
    expected = model[0](X).mean(0)
    td.apply(model, spec, loss_fn=F.cross_entropy)
    torch.optim.swa_utils.update_bn([X, X], model)
    assert_same(model[1].running_mean, expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_step_of_t5_under_layer_drop(reentrant):
    results = []
    for checkpointed in (False, True):
        model = families.build("t5", use_cache=False)
        if checkpointed:
            model.activation_checkpointing_enable({"use_reentrant": reentrant})
        td.apply(model, td.LayerDrop(0.4))
        results.append([step(model, families.batch("t5"), seed) for seed in range(4)])
    assert_same(*results)


def test_two_models_that_share_an_encoder_each_get_their_own_method():
    def build(rate, encoder=None):
        own = families.mlp(0.1)
        model = nn.Sequential(own[:3] if encoder is None else encoder, own[3])
        td.apply(model, td.MoReDrop(rate), loss_fn=F.cross_entropy)
        return model

    first = build(0.2)
    batch = {"input": X, "labels": Y}
    for model, rate in ((build(0.5, first[0]), 0.5), (first, 0.2)):
        assert_same(step(model, batch), step(build(rate), batch))


def test_function_transforms_see_a_skipped_layer():
    model, batch = families.build("llama", dropout=0), families.batch("llama")
    td.apply(model, td.LayerDrop(0.999999))
    weights = {name: weight.detach() for name, weight in model.named_parameters()}
    found = torch.func.grad(lambda w: torch.func.functional_call(model, w, (), batch).loss)(weights)
    assert_same(found, gradients(model, model(**batch).loss))


def test_forward_mode_gives_the_masks_own_derivative():
    model = nn.Sequential(nn.Dropout(0.1))
    td.apply(model, td.Dropout(0.5))
    with forward_ad.dual_level():
        value, tangent = forward_ad.unpack_dual(model(forward_ad.make_dual(X, 3 * X)))
    assert (value == 0).any()
    assert_same(tangent, 3 * value)
