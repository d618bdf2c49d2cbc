"""Seq2SeqTrainer, Accelerate and peft."""

import accelerate
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from accelerate.state import AcceleratorState

import torchdrop as td
from tests import families
from tests.helpers import assert_same, record_calls, step, zero_share
from tests.loops.test_trainer import rows, trainer


def test_token_classification_trains(tmp_path):
    model, batch = (
        families.build("bert", auto=hf.AutoModelForTokenClassification),
        families.batch("bert"),
    )
    batch["labels"] = (batch["input_ids"] % 3).masked_fill(batch["attention_mask"] == 0, -100)
    before = model.eval()(**batch).loss
    handle = td.apply(model, td.UniDrop(), td.RDrop())
    trainer(model, rows(batch), tmp_path, max_steps=15).train()
    assert model.eval()(**batch).loss < 0.8 * before
    assert handle.metrics["regularizer"] > 0


@pytest.mark.parametrize("family", families.SEQ2SEQ)
def test_seq2seq_trainer_trains_with_label_smoothing_and_generates(family, tmp_path):
    model, data = families.build(family), rows(families.batch(family))
    smooth = torch.nn.CrossEntropyLoss(label_smoothing=0.1)
    handle = td.apply(model, td.UniDrop(), td.MoReDrop(), loss_fn=smooth)
    settings = {"predict_with_generate": True, "generation_max_length": 6, "max_steps": 10}
    run = trainer(model, data, tmp_path, hf.Seq2SeqTrainer, **settings)
    before = run.evaluate(data)["eval_loss"]
    run.train()
    generated = run.predict(data)
    assert generated.metrics["test_loss"] < before
    handle.remove()
    assert (run.predict(data).predictions == generated.predictions).all()


def test_a_second_adapter_trains_on_a_merged_model_or_the_error_says_how():
    def adapter(model):
        return peft.get_peft_model(model, peft.LoraConfig(target_modules=["up_proj"])).train()

    first, batch = adapter(families.build("llama")), families.batch("llama")
    handle = td.apply(first, td.MoReDrop(0.2))
    step(first, batch)
    second = adapter(first.merge_and_unload())
    with pytest.raises(td.TorchdropError, match=r"handle\.remove\(\)"):
        step(second, batch)
    handle.remove()
    handle = td.apply(second, td.MoReDrop(0.2))
    step(second, batch)
    assert handle.metrics["gap"] != 0


@pytest.mark.parametrize("precision", ["no", "bf16"])
@pytest.mark.parametrize("order", ["before", "after"])
def test_accelerate_trains_with_accumulation(precision, order):
    AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = accelerate.Accelerator(
        cpu=True, mixed_precision=precision, gradient_accumulation_steps=2
    )
    model, x, y = families.mlp(), torch.randn(16, 6), torch.arange(16) % 3
    before = F.cross_entropy(model(x), y)
    optimiser = torch.optim.Adam(model.parameters(), 0.05)
    if order == "before":
        td.apply(model, td.MoReDrop(0.3), loss_fn=F.cross_entropy)
    model, optimiser = accelerator.prepare(model, optimiser)
    if order == "after":
        td.apply(model, td.MoReDrop(0.3), loss_fn=F.cross_entropy)
    for _ in range(30):
        with accelerator.accumulate(model):
            accelerator.backward(model(x, labels=y).loss)
            optimiser.step()
            optimiser.zero_grad()
    AcceleratorState._reset_state(reset_partial_state=True)
    assert td.handle_of(model).metrics["gap"] != 0
    assert model.eval()(x, labels=y).loss < 0.7 * before


def with_lora(model, task):
    torch.manual_seed(0)
    config = peft.LoraConfig(task_type=task, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, config).train()


@pytest.mark.parametrize(
    "spec", ["dropout:p=0.2+unidrop+moredrop", "dropconnect+rdrop", "moredropl"]
)
@pytest.mark.parametrize(
    ("family", "task"), [("llama", "CAUSAL_LM"), ("roberta", "SEQ_CLS"), ("t5", "SEQ_2_SEQ_LM")]
)
def test_lora_before_or_after_gives_the_same_step(family, task, spec):
    before, after = with_lora(families.build(family), task), families.build(family)
    td.apply(before, spec)
    td.apply(after, spec)
    after = with_lora(after, task)
    steps = [step(model, families.batch(family)) for model in (before, after)]
    assert_same(*steps)
    assert steps[0][1].keys() == {n for n, p in before.named_parameters() if p.requires_grad}
    assert td.handle_of(after).metrics["regularizer"] != 0


def test_loras_own_dropout_is_set_even_from_zero():
    model = with_lora(families.build("llama", dropout=0), "CAUSAL_LM")
    calls = record_calls(model.get_base_model().model.layers[0].mlp.up_proj.lora_A["default"])
    td.apply(model, td.Dropout(0.3))
    model(**families.batch("llama", size=128))
    assert zero_share([calls[0][0][:, :6]]) == pytest.approx(0.3, abs=0.02)
