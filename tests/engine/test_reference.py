"""The reference that a loss such as DPO's is measured against gets no noise."""

import copy

import peft
import pytest
import torch

import torchdrop as td
from tests import families
from tests.helpers import assert_same

BATCH = families.batch("llama")


def logits(model):
    with torch.no_grad():
        return model(**BATCH).logits


def with_adapters(applies_first, spec):
    model, config = families.build("llama"), peft.LoraConfig(init_lora_weights=False)
    if applies_first:
        td.apply(model, spec)
    model = peft.get_peft_model(model, config)
    model.add_adapter("ref", config)
    if not applies_first:
        td.apply(model, spec)
    return model.train()


@pytest.mark.parametrize("spec", ["dropout:p=0.3", "unidrop", "rdrop:p=0.3"])
@pytest.mark.parametrize("applies_first", [False, True])
def test_a_model_without_its_adapters_or_with_another_is_dense(applies_first, spec):
    model = with_adapters(applies_first, spec)
    model(**BATCH).loss.backward()
    with model.disable_adapter():
        assert_same(logits(model), logits(families.build("llama").eval()))
    model.set_adapter("ref")
    assert_same(logits(model), logits(model.eval()))
    model.train().set_adapter("default")
    assert not logits(model).equal(logits(model))


def test_a_frozen_copy_is_dense_and_a_frozen_original_keeps_its_noise():
    model = families.build("llama")
    td.apply(model, td.Dropout(0.3))
    reference = copy.deepcopy(model).requires_grad_(False)
    assert_same(logits(reference), logits(families.build("llama").eval()))
    with td.handle_of(reference).noisy():
        assert not logits(reference).equal(logits(reference))
    model.requires_grad_(False)
    assert not logits(model).equal(logits(model))
    backbone = copy.deepcopy(model)
    assert not logits(backbone).equal(logits(backbone))
