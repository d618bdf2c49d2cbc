"""The model's call: where its loss comes from, and on what scale."""

import copy
import gc
import weakref
from collections import namedtuple
from dataclasses import dataclass
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

import torchdrop as td
from tests import families
from tests.helpers import assert_same, gradients, step

X, Y = torch.linspace(-2, 2, 24).view(4, 6), torch.tensor([0, 1, 2, 1])


@dataclass
class Frozen:
    logits: torch.Tensor
    loss: torch.Tensor


Named = namedtuple("Named", "logits loss")


class OwnLoss(nn.Module):
    def __init__(self, pack):
        super().__init__()
        self.net, self.pack = families.mlp(0.3), pack

    def forward(self, batch):
        logits = self.net(batch["x"])
        return self.pack(logits, F.cross_entropy(logits, batch.pop("y")))


@pytest.mark.parametrize(
    ("pack", "read"),
    [
        (Frozen, lambda output: output.loss),
        (Named, lambda output: output.loss),
        (lambda logits, loss: (logits, loss), lambda output: output[1]),
        (lambda logits, loss: {"logits": logits, "loss": loss}, lambda output: output["loss"]),
        (lambda logits, loss: loss, lambda output: output),
    ],
)
def test_any_usual_output_gets_the_regularised_loss(pack, read):
    model, batch = OwnLoss(pack), {"x": X, "y": Y}
    handle = td.apply(model, td.MoReDrop())
    loss = read(model(batch)).item()
    assert loss == handle.metrics["loss"] != handle.metrics["dense_loss"]
    assert batch.keys() == {"x", "y"}


def test_a_tuple_from_transformers_gets_it_too():
    model = families.build("bert")
    handle = td.apply(model, td.RDrop())
    loss, logits = model(**families.batch("bert"), return_dict=False)
    assert loss.item() == handle.metrics["loss"]
    assert logits.shape == (4, 3)


def test_loss_fn_gives_a_loss_in_training_and_in_eval():
    model = families.mlp(0.3)
    td.apply(model, td.MoReDrop(), loss_fn=F.cross_entropy)
    trained = model(X, labels=Y)
    assert trained[0] is trained["loss"] is trained.loss
    logits = model.eval()(X)
    assert_same(trained.logits, logits)
    with torch.no_grad():
        assert_same(model(X, labels=Y).loss, F.cross_entropy(logits, Y))


@pytest.mark.parametrize("family", families.TRANSFORMERS)
def test_loss_fn_sees_flat_and_aligned_logits(family):
    model, batch = families.build(family, dropout=0), families.batch(family)
    expected = step(model, batch)
    td.apply(model, td.MoReDrop(p=0), loss_fn=F.cross_entropy)
    assert_same(step(model, batch), expected)
    assert next(iter(model(**batch))) == "loss"


def test_a_regression_loss_fn_does_not_broadcast():
    model, targets = nn.Sequential(nn.Linear(6, 1)), torch.arange(4.0)
    td.apply(model, "default", loss_fn=F.mse_loss)
    output = model(X, labels=targets)
    assert_same(output.loss, (output.logits[:, 0] - targets).square().mean())


@pytest.mark.parametrize(
    ("family", "loss_fn", "honours"),
    [
        ("llama", None, True),
        ("vit", None, True),
        ("bert", None, False),
        ("t5", None, False),
        ("bert", F.cross_entropy, True),
        ("llama", F.cross_entropy, True),
    ],
)
@pytest.mark.parametrize("spec", ["moredrop:p=0.3", "moredropl", "rdrop:p=0.3", "unidrop"])
def test_accumulation_scales_the_loss_and_the_regulariser_alike(family, loss_fn, honours, spec):
    model, batch = families.build(family), families.batch(family)
    labels = batch["labels"][:, 1:] if family in families.CAUSAL else batch["labels"]
    accumulated = batch | {"num_items_in_batch": 4 * labels.ne(-100).sum()}
    if loss_fn is None:
        assert (step(model, accumulated)[0] < step(model, batch)[0] / 2) == honours
    handle = td.apply(model, spec, loss_fn=loss_fn)
    quarters = [step(model, accumulated) for _ in range(2)]
    metrics = handle.metrics
    loss, grads = step(model, batch)
    scale = 0.25 if honours else 1
    for quarter in quarters:
        assert_same(quarter, (loss * scale, {name: g * scale for name, g in grads.items()}))
    assert metrics == pytest.approx(handle.metrics, abs=1e-5)


def test_scaling_the_loss_in_place_leaves_the_metrics_alone():
    for spec in ("moredrop", "unidrop"):
        model = families.build("bert")
        handle = td.apply(model, spec)
        loss = model(**families.batch("bert")).loss
        expected = loss.item()
        loss *= 8
        loss.backward()
        assert handle.metrics["loss"] == expected


def test_a_training_call_without_a_loss_points_to_loss_fn():
    model, batch = families.build("bert"), families.batch("bert")
    del batch["labels"]
    td.apply(model, td.MoReDrop())
    with pytest.raises(td.TorchdropError, match="loss_fn="):
        model(**batch)
    with torch.no_grad():
        assert model(**batch).logits.shape == (4, 3)
    teacher = copy.deepcopy(model).requires_grad_(False)
    assert teacher(**batch).logits.shape == (4, 3)


def test_a_loss_computed_from_the_logits_is_refused_in_backward():
    model, batch = families.build("bert"), families.batch("bert")
    td.apply(model, td.MoReDrop())
    with pytest.raises(td.TorchdropError, match="loss_fn="):
        F.cross_entropy(model(**batch).logits, batch["labels"]).backward()
    assert model.dropout.p == 0.1
    output = model(**batch)
    (output.loss + output.logits.square().mean()).backward()


def test_a_callers_cache_is_refused():
    model = families.build("llama")
    td.apply(model, td.MoReDrop())
    with pytest.raises(td.TorchdropError, match="key-value cache"):
        model(**families.batch("llama"), cache=hf.DynamicCache())


@pytest.mark.parametrize(
    "enter", [lambda m: m.bert, lambda m: m.bert.forward, lambda m: m.base_model]
)
def test_training_a_part_directly_is_refused(enter):
    model = families.build("bert")
    td.apply(model, td.UniDrop())
    with pytest.raises(td.TorchdropError, match=r"handle\.loss"):
        enter(model)(families.batch("bert")["input_ids"])


def test_embedding_the_tokens_first_is_no_bypass():
    model, batch = families.build("t5"), families.batch("t5")
    td.apply(model, td.MoReDrop())
    embedded = model.get_input_embeddings()(batch.pop("input_ids"))
    assert model(**batch, inputs_embeds=embedded).loss.isfinite()


@pytest.mark.parametrize("order", ["before", "after"])
def test_the_users_own_pre_hook_reaches_every_pass(order):
    model, seen = families.mlp(0.3), []
    double = partial(model.register_forward_pre_hook, lambda _, args: (args[0] * 2,))
    apply = partial(td.apply, model, td.RDrop(), loss_fn=F.cross_entropy)
    for action in (double, apply) if order == "before" else (apply, double):
        action()
    model[0].register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    model(X, labels=Y)
    assert_same(seen, [X * 2, X * 2])


def test_two_calls_share_one_backward():
    model, batches = families.build("gpt2"), [families.batch("gpt2", seed=s) for s in (0, 1)]
    model.activation_checkpointing_enable()
    td.apply(model, td.UniDrop(), td.MoReDrop())
    torch.manual_seed(0)
    apart = [gradients(model, model(**batch).loss) for batch in batches]
    torch.manual_seed(0)
    together = gradients(model, sum(model(**batch).loss for batch in batches))
    assert_same(together, {name: apart[0][name] + apart[1][name] for name in together})


@pytest.mark.parametrize("spec", ["unidrop+cutout+moredrop", "moredropl", "worstcasedrop"])
def test_a_step_leaves_no_activation_for_the_garbage_collector(spec):
    model, batch, seen = families.build("vit"), families.batch("vit"), []
    td.apply(model, spec)
    for module in (model.vit.embeddings, model.vit.layers[2], model.classifier):
        module.register_forward_pre_hook(lambda _, args: seen.append(weakref.ref(args[0])))
    step(model, batch)
    gc.disable()
    try:
        seen.clear()
        step(model, batch)
        assert len(seen) >= 3
        assert not any(reference() is not None for reference in seen)
    finally:
        gc.enable()


def test_back_propagating_in_eval_mode_warns_once():
    model, batch = families.build("bert").eval(), families.batch("bert")
    td.apply(model, td.UniDrop())
    torch.autograd.grad(model(**batch).loss, model.classifier.weight)
    with pytest.warns(td.TorchdropWarning, match=r"model\.train\(\)") as caught:
        for _ in range(2):
            model(**batch).loss.backward()
    assert len(caught) == 1


def test_a_site_that_never_fires_warns_once():
    model = families.build("bert")
    model.spare = nn.Linear(4, 4)
    td.apply(model, td.Dropout(0.1, target=["spare", "pooler"]))
    with pytest.warns(td.TorchdropWarning, match=r"never fired.*'spare'") as caught:
        for _ in range(2):
            model(**families.batch("bert"))
    assert len(caught) == 1


def test_a_backbone_left_in_eval_mode_is_reported():
    model = families.build("bert")
    model.bert.eval()
    td.apply(model, td.UniDrop())
    with pytest.warns(td.TorchdropWarning, match="eval mode"):
        model(**families.batch("bert"))


def test_later_hooks_see_the_models_arguments_and_not_the_labels():
    model, seen = families.mlp(0.3), []
    td.apply(model, td.MoReDrop(), loss_fn=F.cross_entropy)
    model.register_forward_pre_hook(lambda _, args, kwargs: (args, {}), with_kwargs=True)
    model.register_forward_hook(lambda *call: seen.append(call[2]), with_kwargs=True)
    assert model(X, labels=Y).loss.requires_grad
    assert seen == [{}]


@pytest.mark.parametrize("register", ["register_forward_pre_hook", "register_forward_hook"])
def test_a_hook_can_call_the_model_and_copy_it(register):
    model, found = families.mlp(0.3), []
    handle = td.apply(model, td.MoReDrop(), loss_fn=F.cross_entropy)

    def hook(*_):
        registered.remove()
        for each in (model, copy.deepcopy(model)):
            each(X, labels=Y)
            found.append(td.handle_of(each).metrics["gap"])

    registered = getattr(model, register)(hook)
    model(X, labels=Y).loss.backward()
    assert len(found) == 2 and all(found) and handle.metrics["gap"]
