from dataclasses import replace

import pytest
import torch
from torch.nn.utils import parameters_to_vector

from tests.training.conftest import prepare
from torchdrop.training.optimizers import make_optimizer
from torchdrop.training.reporter import Reporter
from torchdrop.training.session import Training, train_in_memory


def fit(setup, checkpoints):
    return Training(setup, Reporter()).fit(checkpoints)


def first_update(settings, **changes):
    """Adam and clipping would both hide a gradient of the wrong size, so it takes SGD."""
    setup = prepare(settings, optimizer="sgd", lr=1.0, warmup=0, max_steps=1, **changes)
    before = parameters_to_vector(setup.task_model.model.parameters()).detach()
    train_in_memory(setup, Reporter())
    return parameters_to_vector(setup.task_model.model.parameters()).detach() - before


def test_every_method_sees_the_same_batches_and_each_epoch_new_ones(setups):
    def batches(method):
        setup, seen = prepare(setups["bert"], method=method, epochs=2), []
        collate = setup.task_model.collate

        def record(rows):
            batch = collate(rows)
            seen.append(batch["input_ids"].tolist())
            return batch

        setup.task_model.collate = record
        train_in_memory(setup, Reporter())
        return seen

    plain = batches("none")
    assert plain == batches("unidrop+moredrop")
    assert plain[: len(plain) // 2] != plain[len(plain) // 2 :]


@pytest.mark.parametrize("family", ["bert", "vit"])
@pytest.mark.parametrize("class_weight", [None, "balanced"])
@pytest.mark.parametrize("rows", [32, 21])
def test_one_batch_and_two_accumulated_give_the_same_update(setups, family, class_weight, rows):
    settings = replace(setups[family], class_weight=class_weight, limit=rows, holdout=0)
    whole = first_update(settings, batch_size=32)
    assert whole.norm() > 0.01
    halves = first_update(settings, batch_size=16, accumulate=2)
    torch.testing.assert_close(halves, whole, atol=1e-5, rtol=0)


@pytest.mark.parametrize("family", ["bert", "vit", "timm"])
def test_a_model_under_a_custom_loss_keeps_its_labels_and_metrics(setups, tmp_path, family):
    setup = prepare(setups[family], method="moredropl", class_weight="balanced", epochs=15, lr=1e-2)
    outcome = fit(setup, tmp_path)
    assert outcome.splits["eval"].scores["accuracy"] > 0.9
    assert {"eval_loss", "dense_loss", "sub_loss"} <= outcome.history[-1].keys()


def test_a_small_file_gets_enough_epochs_by_default(setups):
    assert prepare(setups["bert"], epochs=None, batch_size=8).steps >= 200


def test_accumulated_translations_weigh_every_token_the_same(setups):
    whole = first_update(setups["t5"], batch_tokens=None, batch_size=24)
    assert whole.norm() > 0.01
    thirds = first_update(setups["t5"], batch_tokens=None, batch_size=8, accumulate=3)
    torch.testing.assert_close(thirds, whole, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("name", "kind", "lr"),
    [
        (None, torch.optim.SGD, 0.1),
        ("adamw", torch.optim.AdamW, 1e-3),
        ("adam", torch.optim.Adam, 1e-3),
    ],
)
def test_each_optimizer_gets_a_rate_that_suits_it(setups, name, kind, lr):
    setup = prepare(setups["resnet"], optimizer=name, lr=None)
    optimizer = make_optimizer(setup.task_model.model, setup.settings, beta2=0.999)
    assert (type(optimizer), optimizer.defaults["lr"]) == (kind, lr)
    assert optimizer.param_groups[0].get("momentum", 0.9) == 0.9


def test_the_inverse_square_root_halves_the_rate_at_four_times_the_warm_up(setups, tmp_path):
    setup = prepare(setups["bert"], schedule="inverse-sqrt", warmup=2, max_steps=9, lr=0.01)
    rates = [line["learning_rate"] for line in fit(setup, tmp_path).history]
    assert [rates[i] for i in (1, 2, 8)] == pytest.approx([0.005, 0.01, 0.005])
