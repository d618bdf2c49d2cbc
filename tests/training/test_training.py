from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from torchdrop.tasks.registry import load_corpus
from torchdrop.training.inputs import divide, read
from torchdrop.training.reporter import Reporter
from torchdrop.training.session import Training
from torchdrop.training.setup import set_up


def prepare(settings, limit=None, **changes):
    settings = replace(settings, **changes)
    languages = settings.source and (settings.source, settings.target)
    corpus = load_corpus(settings.train, languages=languages).divide(limit, settings.seed)
    return Training(set_up(settings, corpus, Reporter()), Reporter())


def test_every_method_sees_the_same_batches_and_each_epoch_new_ones(setups, tmp_path):
    def batches(method):
        training, seen = prepare(setups["bert"], method=method, epochs=2), []
        collate = training.setup.task_model.collate

        def record(rows):
            seen.append([row["input_ids"] for row in rows])
            return collate(rows)

        training.setup.task_model.collate = record
        training.fit(tmp_path / method)
        return seen

    plain = batches("none")
    assert plain == batches("unidrop+moredrop")
    assert plain[: len(plain) // 2] != plain[len(plain) // 2 :]


def test_predictions_keep_the_order_of_the_input(setups, tmp_path):
    training = prepare(setups["bert"])
    rows, model = training.setup.splits["train"].rows, training.setup.task_model.model
    predicted = training.build_trainer(tmp_path).predict(rows).predictions
    with torch.no_grad():
        one_by_one = torch.cat(
            [model(**training.setup.task_model.collate([row])).logits for row in rows]
        )
    torch.testing.assert_close(torch.tensor(predicted), one_by_one, atol=1e-5, rtol=0)


@pytest.mark.parametrize("family", ["bert", "vit"])
@pytest.mark.parametrize("class_weight", [None, "balanced"])
@pytest.mark.parametrize("rows", [32, 21])
def test_one_batch_and_two_accumulated_give_the_same_update(
    setups, tmp_path, family, class_weight, rows
):
    def update(batch_size, accumulate):
        settings = replace(
            setups[family],
            batch_size=batch_size,
            accumulate=accumulate,
            class_weight=class_weight,
            max_steps=1,
        )
        training = prepare(settings, limit=rows)
        weights = list(training.setup.task_model.model.parameters())
        before = torch.nn.utils.parameters_to_vector(weights).detach()
        trainer = training.build_trainer(tmp_path / str(accumulate))
        # Adam and clipping would both hide a gradient of the wrong size.
        trainer.optimizer, trainer.args.max_grad_norm = torch.optim.SGD(weights, lr=1.0), 0
        trainer.train()
        return torch.nn.utils.parameters_to_vector(weights).detach() - before

    whole = update(32, 1)
    assert whole.norm() > 0.01
    torch.testing.assert_close(update(16, 2), whole, atol=1e-5, rtol=0)


@pytest.mark.parametrize("family", ["bert", "vit", "timm"])
def test_a_model_under_a_custom_loss_keeps_its_labels_and_metrics(setups, tmp_path, family):
    training = prepare(
        setups[family], method="moredropl", class_weight="balanced", epochs=15, lr=1e-2
    )
    outcome = training.fit(tmp_path)
    assert outcome.splits["eval"].scores["accuracy"] > 0.9
    assert {"eval_loss", "dense_loss", "sub_loss"} <= outcome.history[-1].keys()


def test_a_small_file_gets_enough_epochs_by_default(setups):
    assert prepare(setups["bert"], epochs=None, batch_size=8).setup.steps >= 200


def test_accumulated_translations_weigh_every_token_the_same(setups, tmp_path):
    def update(batch_size, accumulate):
        sizes = {"batch_size": batch_size, "batch_tokens": None, "accumulate": accumulate}
        training = prepare(setups["t5"], optimizer="sgd", lr=1.0, max_steps=1, **sizes)
        training.build_trainer(tmp_path / str(accumulate)).train()
        return torch.nn.utils.parameters_to_vector(training.setup.task_model.model.parameters())

    start = torch.nn.utils.parameters_to_vector(
        prepare(setups["t5"]).setup.task_model.model.parameters()
    )
    whole = update(24, 1)
    assert (whole - start).norm() > 0.01
    torch.testing.assert_close(update(8, 3), whole, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("name", "kind", "lr"),
    [
        (None, torch.optim.SGD, 0.1),
        ("adamw", torch.optim.AdamW, 1e-3),
        ("adam", torch.optim.Adam, 1e-3),
    ],
)
def test_each_optimizer_gets_a_rate_that_suits_it(setups, tmp_path, name, kind, lr):
    trainer = prepare(setups["resnet"], optimizer=name, lr=None).build_trainer(tmp_path)
    optimizer = trainer.create_optimizer()
    assert (type(optimizer), optimizer.defaults["lr"]) == (kind, lr)
    assert optimizer.param_groups[0].get("momentum", 0.9) == 0.9


def test_the_inverse_square_root_halves_the_rate_at_four_times_the_warm_up(setups, tmp_path):
    training = prepare(setups["bert"], schedule="inverse-sqrt", warmup=2, max_steps=9, lr=0.01)
    rates = [line["learning_rate"] for line in training.fit(tmp_path).history]
    assert [rates[i] for i in (1, 2, 8)] == pytest.approx([0.005, 0.01, 0.005])


def test_a_run_that_falls_behind_the_clock_ends_early_with_its_schedule_complete(
    setups, monkeypatch
):
    settings = replace(setups["bert"], epochs=None, max_steps=20, warmup=0, metric="accuracy")
    setup = set_up(settings, divide(read(settings), settings), Reporter())
    training = Training(setup, Reporter())
    clock = SimpleNamespace(monotonic=lambda: training._trainer.state.global_step)
    monkeypatch.setattr("torchdrop.training.deadline.time", clock)
    training.train_quickly(seconds=5)
    assert training.score().steps == 5
    assert training._trainer.lr_scheduler.get_last_lr()[0] == 0
