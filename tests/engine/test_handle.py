import copy
import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchdrop as td
from tests import families
from tests.helpers import assert_same, gradients, record_outputs, snapshot, step


@pytest.mark.parametrize("spec", ["unidrop:data=0", "unidrop:data=0+moredrop", "rdrop"])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_handle_loss_through_submodules_equals_the_models_call(spec, checkpointing):
    model, batch = families.build("bert"), families.batch("bert")
    if checkpointing:
        model.activation_checkpointing_enable()
    handle = td.apply(model, spec)
    expected = step(model, batch)

    def by_hand():
        pooled = model.bert(batch["input_ids"], batch["attention_mask"]).pooler_output
        logits = model.classifier(model.dropout(pooled))
        return td.Result(F.cross_entropy(logits, batch["labels"]), logits=logits)

    torch.manual_seed(0)
    result = handle.loss(by_hand)
    assert isinstance(result, td.Result)
    assert_same((result.loss.detach(), gradients(model, result.loss)), expected)


def test_calls_of_the_model_inside_handle_loss_are_plain():
    model, batch = families.build("bert"), families.batch("bert")
    handle = td.apply(model, td.UniDrop(), td.MoReDrop())
    expected, _ = step(model, batch)
    passes = record_outputs(model.classifier)
    torch.manual_seed(0)
    assert_same(handle.loss(lambda: model(**batch).loss), expected)
    assert len(passes) == 2
    model.eval()
    assert_same(handle.loss(lambda: model(**batch).loss), model(**batch).loss)


@pytest.mark.parametrize(
    ("spec", "function", "message"),
    [
        ("moredropl", lambda logits: logits.sum(), "use MoReDrop"),
        ("rdrop", lambda logits: logits.sum(), r"td\.Result"),
        ("moredrop", lambda logits: logits, "one element"),
        ("moredrop", lambda logits: logits.sum().item(), "returned float"),
        ("rdrop", lambda x: td.Result(x.sum(), logits=x, mask=torch.ones(9)), "mask has shape"),
        ("rdrop", lambda x: td.Result(x.sum(), logits=x, kind="binary"), "kind is 'binary'"),
    ],
)
def test_handle_loss_refuses_what_it_cannot_use(spec, function, message):
    model = families.mlp(0.2)
    handle = td.apply(model, spec)
    with pytest.raises(td.TorchdropError, match=message):
        handle.loss(lambda: function(model(torch.ones(2, 6))))
    assert model[2].p == 0.2


def test_contexts_nest_and_leave_all_as_it_was():
    model, batch = families.build("bert"), families.batch("bert")
    expected = model.eval()(**batch).logits
    handle = td.apply(model.train(), td.UniDrop(), td.MoReDrop())
    before = snapshot(model)
    with handle.noisy():
        with handle.dense():
            assert_same(model(**batch).logits, expected)
        assert not torch.allclose(model(**batch).logits, expected)
    assert snapshot(model) == before


def test_eval_called_inside_a_context_outlasts_it():
    model = families.build("bert")
    with td.apply(model, td.UniDrop()).dense():
        model.eval()
    assert not any(module.training for module in model.modules())


def test_a_copy_made_inside_a_pass_is_refused():
    model = families.mlp(0.2)
    with td.apply(model, td.MoReDrop()).dense(), pytest.raises(td.TorchdropError, match="copied"):
        copy.deepcopy(model)


def test_a_copy_of_one_part_is_free_and_a_copy_of_the_whole_is_guarded():
    model, ids = families.build("bert"), families.batch("bert")["input_ids"]
    td.apply(model, td.UniDrop())
    assert copy.deepcopy(model.bert)(ids).pooler_output.requires_grad
    with pytest.raises(td.TorchdropError, match="outside a call"):
        copy.deepcopy(model).bert(ids)


def test_a_removed_handle_says_so():
    handle = td.apply(families.mlp(0.2), td.MoReDrop())
    handle.remove()
    handle.remove()
    assert handle.sites == []
    with pytest.raises(td.TorchdropError, match="was removed"):
        handle.loss(lambda: torch.zeros(()))


def test_state_survives_json():
    handles = [td.apply(families.mlp(0.2), td.MoReDrop()) for _ in range(2)]
    handles[0].progress = 0.4
    handles[1].load_state_dict(json.loads(json.dumps(handles[0].state_dict())))
    assert handles[1].progress == 0.4
    with pytest.raises(td.TorchdropError, match="not the state of a handle"):
        handles[1].load_state_dict(nn.Linear(1, 1).state_dict())
    with pytest.raises(td.TorchdropError, match="from 0 to 1"):
        handles[1].progress = 30


def test_moredropls_sub_model_in_a_context_has_a_dense_backbone():
    model, batch = families.build("bert").eval(), families.batch("bert")
    pooled, expected = record_outputs(model.bert.pooler), model(**batch).logits
    with td.apply(model, td.MoReDropL(0.5)).noisy():
        assert not torch.allclose(model(**batch).logits, expected)
    assert_same(pooled[1], pooled[0])
