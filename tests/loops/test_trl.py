"""TRL's SFTTrainer, whose fused head builds no logits."""

import datasets
import peft
import pytest
import torch
import transformers as hf
import trl

import torchdrop as td
from tests import families
from tests.helpers import OBJECTIVES, assert_same, record_outputs, step
from tests.loops.test_frameworks import with_lora

IDS = families.tokens(3, 9, torch.Generator().manual_seed(0))[0][:1].repeat(4, 1)
LABELS = IDS.masked_fill(torch.arange(9) < 3, -100)  # the first tokens are a prompt


class Seeded(hf.TrainerCallback):
    def on_step_begin(self, *_, **__):
        torch.manual_seed(0)


def sft(model, folder, labels=LABELS, peft_config=None, **settings):
    defaults = {"max_steps": 1, "optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0}
    defaults |= {"use_cpu": True, "bf16": False, "save_strategy": "no", "disable_tqdm": True}
    defaults |= {"dataset_kwargs": {"skip_prepare_dataset": True}, "logging_steps": 1}
    defaults |= {"train_sampling_strategy": "sequential"}
    data = datasets.Dataset.from_dict({"input_ids": IDS.tolist(), "labels": labels.tolist()})
    trainer = trl.SFTTrainer(
        model,
        trl.SFTConfig(str(folder), **defaults | settings),
        train_dataset=data,
        eval_dataset=data,
        processing_class=families.tokenizer(),
        peft_config=peft_config,
        callbacks=[Seeded()],
    )
    trainer.train()
    return trainer


@pytest.mark.parametrize(
    "spec", [*OBJECTIVES, "unidrop", "unidrop+moredrop", "droppath:p=0.5+rdrop"]
)
def test_with_lora_it_takes_the_step_of_a_plain_loop(spec, tmp_path):
    labels = LABELS.clone()
    labels[0] = -100  # a row for Consistency
    model, by_hand = (with_lora(families.build("llama"), "CAUSAL_LM") for _ in range(2))
    td.apply(model, spec)
    logged = sft(model, tmp_path, labels).state.log_history[0]
    td.apply(by_hand, spec)
    batch = {"input_ids": IDS, "labels": labels, "attention_mask": torch.ones_like(IDS)}
    loss, _ = step(by_hand, batch)
    torch.optim.SGD(by_hand.parameters(), 0.1).step()
    assert_same(model.state_dict(), by_hand.state_dict())
    assert logged["loss"] == pytest.approx(float(loss), abs=1e-3)


def test_the_trainers_own_metrics_are_those_of_its_fused_head(tmp_path):
    logs = []
    for spec in ("default", "rdrop:p=0"):
        model = families.build("llama", dropout=0)
        td.apply(model, spec)
        trainer = sft(model, tmp_path, max_steps=4, per_device_train_batch_size=1)
        logs.append(trainer.state.log_history[3] | {"eval_loss": trainer.evaluate()["eval_loss"]})
    assert logs[0]["mean_token_accuracy"] > 0
    assert logs[1] == pytest.approx(logs[0], rel=1e-3)


def test_accumulation_and_a_batch_without_labels_keep_the_scale(tmp_path):
    labels, models = LABELS.clone(), []
    labels[0], labels[1, :6] = -100, -100
    for spec in ("default", "rdrop:p=0"):
        models.append(families.build("llama", dropout=0))
        td.apply(models[-1], spec)
        sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4}
        sft(models[-1], tmp_path, labels, **sizes)
    assert_same(*(model.state_dict() for model in models))


def test_the_trainer_may_add_the_adapter_itself(tmp_path):
    model = families.build("llama")
    handle = td.apply(model, td.SimCut(0.3))
    sft(model, tmp_path, peft_config=peft.LoraConfig(task_type="CAUSAL_LM"))
    assert handle.metrics["regularizer"] > 0


def test_methods_that_read_no_logits_keep_the_fused_head(tmp_path):
    model = families.build("llama")
    logits = record_outputs(model.lm_head)
    handle = td.apply(model, td.FeatureDropout(0, output=0.5), td.MoReDrop())
    sft(model, tmp_path)
    assert logits == []
    assert handle.metrics["gap"] != 0


def test_a_loss_fn_gives_label_smoothing(tmp_path):
    model, by_hand = families.build("llama", dropout=0), families.build("llama", dropout=0)
    td.apply(model, td.MoReDrop(0), loss_fn=torch.nn.CrossEntropyLoss(label_smoothing=0.2))
    assert sft(model, tmp_path).evaluate()["eval_loss"] > 0
    sft(by_hand, tmp_path, label_smoothing_factor=0.2)
    assert_same(model.state_dict(), by_hand.state_dict())


@pytest.mark.parametrize(
    ("spec", "settings", "message"),
    [
        ("moredrop", {"loss_type": "dft"}, "loss_type='nll'"),
        ("rdrop", {"loss_type": "dft"}, "loss_type='nll'"),
        ("moredrop", {"label_smoothing_factor": 0.1}, "loss_fn="),
    ],
)
def test_a_loss_that_the_trainer_computes_in_another_way_is_refused(
    spec, settings, message, tmp_path
):
    model = families.build("llama")
    td.apply(model, spec)
    with pytest.raises(td.TorchdropError, match=message):
        sft(model, tmp_path, labels=IDS, **settings)


@pytest.mark.parametrize("lora", [False, True])
def test_dpo_measures_against_a_dense_reference(tmp_path, lora):
    model, seen = families.build("gpt2"), {False: [], True: []}
    td.apply(model, td.Dropout(0.3))
    model.register_forward_hook(
        lambda _m, _x, out: seen[torch.is_grad_enabled()].append(out.log_probs[0].sum().item())
    )
    args = trl.DPOConfig(
        tmp_path, max_steps=3, learning_rate=0.0, per_device_train_batch_size=1, use_cpu=True,
        bf16=False, gradient_checkpointing=False, save_strategy="no", report_to="none",
        disable_tqdm=True, precompute_ref_log_probs=not lora,
    )  # fmt: skip
    rows = [{"prompt": "t5 t6", "chosen": " t7 t8", "rejected": " t9 t9"}] * 3
    trl.DPOTrainer(
        model, args=args, train_dataset=datasets.Dataset.from_list(rows),
        processing_class=families.tokenizer(),
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True) if lora else None,
    ).train()  # fmt: skip
    references, policies = seen.values()
    assert references == pytest.approx([references[0]] * 3)
    assert len(set(policies)) == 3
