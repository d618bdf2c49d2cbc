"""The loop trains as transformers' Trainer does, and leaves nothing behind."""

import math
from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from accelerate.state import AcceleratorState, PartialState
from transformers import Trainer, TrainingArguments

import torchdrop as td
from tests.training.conftest import prepare
from tests.training.test_run import Steps
from torchdrop.training.reporter import Reporter
from torchdrop.training.run import run
from torchdrop.training.session import Training, make_loop, train_in_memory


@pytest.fixture(autouse=True)
def fresh_accelerate(monkeypatch):
    monkeypatch.setattr("gc.collect", lambda *_: 0)  # a Trainer's takes longer than these runs
    AcceleratorState._reset_state(reset_partial_state=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize(
    ("family", "optimizer", "schedule", "their_schedule"),
    [
        ("bert", "adamw", "linear", "linear"),
        ("bert", "adam", "inverse-sqrt", "inverse_sqrt"),
        ("vit", "adamw", "constant", "constant_with_warmup"),
        ("timm", "sgd", "cosine", "cosine"),
    ],
)
def test_without_noise_the_loop_reaches_the_trainers_weights(
    setups, tmp_path, family, optimizer, schedule, their_schedule
):
    flags = {"optimizer": optimizer, "schedule": schedule, "warmup": 2, "weight_decay": 0.3}
    setup = prepare(setups[family], limit=48, holdout=0, batch_size=8, accumulate=2, **flags)
    ours = setup.task_model.model
    with torch.no_grad():  # so that the gradient is large enough to be clipped
        for name, parameter in ours.named_parameters():
            parameter.mul_(5 if "classifier" in name or "head" in name else 1).add_(0.01)
    theirs, updates = deepcopy(ours), setup.batches().from_step(0)
    batches = [batch for _ in range(setup.steps) for batch in next(updates)]

    arguments = TrainingArguments(
        tmp_path,
        max_steps=setup.steps,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        train_sampling_strategy="sequential",
        learning_rate=3e-3,
        weight_decay=0.3,
        lr_scheduler_type=their_schedule,
        warmup_steps=2,
        max_grad_norm=0 if optimizer == "sgd" else 1,
        logging_steps=1,
        save_strategy="no",
        remove_unused_columns=False,
        use_cpu=True,
    )
    other = {"adam": (torch.optim.Adam, {}), "sgd": (torch.optim.SGD, {"momentum": 0.9})}
    kind, options = other.get(optimizer, (None, {}))
    trainer = Trainer(
        theirs,
        arguments,
        train_dataset=batches,
        data_collator=lambda one: one[0],
        optimizer_cls_and_kwargs=kind and (kind, {"lr": 3e-3, **options}),
    )
    trainer.model_accepts_loss_kwargs = False  # BERT takes the number of labels, and ignores it
    with td.apply(theirs, "none"):
        trainer.train()
    lines = Training(setup, Reporter()).fit(tmp_path / "ours").history

    their_lines = trainer.state.log_history[:-1]
    assert optimizer == "sgd" or max(line["grad_norm"] for line in their_lines) > 1
    for own, name in (("mean_loss", "loss"), *[(n, n) for n in ("grad_norm", "learning_rate")]):
        expected = [line[name] for line in their_lines]
        assert [line[own] for line in lines] == pytest.approx(expected, rel=1e-4)
    # A key's bias changes no output. Its gradient is rounding error, which Adam magnifies.
    weights = [
        {k: v for k, v in m.state_dict().items() if not k.endswith(("key.bias", "k_proj.bias"))}
        for m in (ours, theirs)
    ]
    torch.testing.assert_close(*weights, atol=2e-5, rtol=1e-5)


def dtypes_of(layer):
    seen = set()
    layer.register_forward_hook(lambda _, __, output: seen.add(output.dtype))
    return seen


def test_trainings_follow_each_other_on_one_model_in_any_precision(setups):
    setup = prepare(setups["bert"], method="unidrop+moredrop", max_steps=2)
    model = setup.task_model.model
    start, seen = deepcopy(model.state_dict()), dtypes_of(model.classifier)
    attributes = [set(vars(module)) for module in model.modules()]
    ends = []
    for precision, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)) * 2:
        model.load_state_dict(start)
        seen.clear()
        train_in_memory(
            replace(setup, settings=replace(setup.settings, precision=precision)), Reporter()
        )
        assert seen == {dtype}
        ends.append(deepcopy(model.state_dict()))
    torch.testing.assert_close(ends[:2], ends[2:], atol=0, rtol=0)
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert not PartialState._shared_state and not AcceleratorState._shared_state


@pytest.mark.parametrize(("precision", "is_fused"), [("fp32", True), ("bf16", False)])
def test_short_texts_avoid_the_fused_attention_where_it_is_slow(setups, precision, is_fused):
    setup = prepare(setups["bert"], method="none", max_steps=2, precision=precision)
    allowed = set()
    setup.task_model.model.classifier.register_forward_hook(
        lambda *_: allowed.add(torch.backends.cuda.flash_sdp_enabled())  # the CPU's switch too
    )
    train_in_memory(setup, Reporter())
    assert allowed == {is_fused}
    assert torch.backends.cuda.flash_sdp_enabled()


def test_fp16_scales_the_loss_and_resumes_with_its_scale(setups, tmp_path):
    def train(folder, reporter, precision="fp16"):
        setup = prepare(setups["bert"], max_steps=5, eval_every=2)
        setup = replace(setup, settings=replace(setup.settings, precision=precision))
        lines = Training(setup, reporter).fit(tmp_path / folder).history
        return [line["grad_norm"] for line in lines], setup.task_model.model.state_dict()

    with pytest.raises(KeyboardInterrupt):
        train("broken", Steps(stop_at=3))
    assert torch.load(tmp_path / "broken/checkpoint-2/scaler.pt")["scale"] > 1
    unbroken = train("unbroken", Reporter())
    torch.testing.assert_close(train("broken", Reporter()), unbroken, atol=0, rtol=0)
    assert unbroken[0] == pytest.approx(train("fp32", Reporter(), "fp32")[0], rel=0.05)


def test_a_launchers_precision_does_not_replace_the_users(setups, tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    setup = prepare(setups["bert"], max_steps=2)
    seen = dtypes_of(setup.task_model.model.classifier)
    Training(setup, Reporter()).fit(tmp_path)
    assert seen == {torch.float32}


def test_a_logger_leaves_no_state_in_accelerate(setups, tmp_path):
    pytest.importorskip("tensorboardX")
    run(replace(setups["bert"], report_to=("tensorboard",), max_steps=1), tmp_path)
    assert not PartialState._shared_state and not AcceleratorState._shared_state


def test_patience_stops_a_run_and_a_resumed_one_at_the_same_step(setups, tmp_path):
    flags = {"keep": "best", "patience": 3, "eval_every": 2, "max_steps": 400, "lr": 1e-9}
    results = [
        Training(prepare(setups["bert"], **flags), Reporter()).fit(tmp_path) for _ in range(2)
    ]
    assert [(result.kept_step, result.steps) for result in results] == [(2, 8)] * 2
    assert results[0].splits["eval"].scores == results[1].splits["eval"].scores


@pytest.mark.parametrize(
    ("flags", "norm"),
    [
        ({}, 1),
        ({"optimizer": "sgd"}, 0),
        ({"optimizer": "sgd", "max_grad_norm": 0.01}, 0.01),
        ({"model": "scratch/transformer-iwslt", "vocab_size": 300}, 0),
    ],
)
def test_gradients_are_clipped_as_the_recipe_or_the_user_says(setups, flags, norm):
    setup = prepare(setups["t5"], **flags)
    with td.apply(setup.task_model.model, "none"):
        assert make_loop(setup).max_grad_norm == (norm or math.inf)
