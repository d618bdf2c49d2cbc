from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.optim.optimizer import register_optimizer_step_post_hook

import torchdrop as td
from tests.training.conftest import prepare
from tests.training.test_run import Steps, history
from torchdrop.errors import DivergedError, TorchdropError, TorchdropWarning
from torchdrop.scoring.answers import unpack
from torchdrop.training.evaluation import answers_on, evaluate, predict, scores_of, split_result
from torchdrop.training.folder import RunFolder, read_result
from torchdrop.training.reporter import Reporter
from torchdrop.training.result import publish, result_of
from torchdrop.training.result_format import RunResult
from torchdrop.training.run import run
from torchdrop.training.session import Training, TrainingResult, train_in_memory


def test_the_weights_do_not_depend_on_which_epochs_are_evaluated(setups, tmp_path):
    settings = replace(setups["bert"], method="unidrop", epochs=6)
    run(settings, tmp_path / "few")
    run(replace(settings, eval_every=3), tmp_path / "each")
    for name, steps in {"few": [6, 12, 18], "each": [3, 6, 9, 12, 15, 18]}.items():
        assert [line["step"] for line in history(tmp_path / name) if "eval_loss" in line] == steps

    setup, folder = prepare(settings), RunFolder(tmp_path / "never", overwrite=False)
    steps, split = train_in_memory(setup, Reporter()), setup.splits["eval"]
    scored = {"eval": split_result(setup, split, predict(setup, split))}
    trained = TrainingResult(scored, steps, steps, 0.0, 0.0, [], None)
    with folder.claim():
        stored = publish(folder, setup, trained, result_of(setup, trained, settings, setup.corpus))
    assert stored.keys() >= RunResult.__annotations__.keys()

    first, *others = (tmp_path / name for name in ("each", "few", "never"))
    for other in others:
        weights = [load_file(out / "model/model.safetensors") for out in (first, other)]
        torch.testing.assert_close(*weights, atol=0, rtol=0)
        for field in "metrics", "steps", "kept_step", "files":
            assert read_result(other)[field] == read_result(first)[field]
        np.testing.assert_equal(unpack(other / "answers.npz"), unpack(first / "answers.npz"))
    assert "model/README.md" in read_result(first)["files"]


@pytest.mark.parametrize("family", ["bert", "vit"])
def test_predictions_keep_the_order_of_the_split_and_draw_nothing(setups, family):
    setup = prepare(setups[family], holdout=0, batch_size=7)
    task_model, split, before = setup.task_model, setup.splits["train"], torch.get_rng_state()
    outputs = predict(setup, split)
    assert torch.equal(torch.get_rng_state(), before)
    batch = task_model.collate([split.rows[i] for i in range(len(split.rows))])
    assert outputs.label_ids.tolist() == batch["labels"].tolist()
    expected = task_model.model(**batch)
    np.testing.assert_allclose(outputs.predictions, expected.logits.detach().numpy(), atol=1e-5)
    assert evaluate(setup, split, 0, False)[1] == pytest.approx(expected.loss.item(), abs=1e-5)


def test_a_prediction_is_given_up_only_if_it_is_late_before_its_last_batch(setups):
    setup = prepare(setups["bert"], holdout=0, limit=60, batch_size=10)
    assert predict(setup, setup.splits["train"], iter([False, False, True]).__next__) is None
    outputs = predict(setup, setup.splits["train"], iter([False, False, False, True]).__next__)
    assert len(outputs.predictions) == 60


def test_training_that_falls_behind_the_clock_ends_early_with_its_schedules_complete(setups):
    setup = prepare(setups["bert"], method="dropout:p=0.1", max_steps=20, warmup=0, lr=0.01)
    seen, steps = [], Steps()

    def record(optimizer, *_):
        handle = td.handle_of(setup.task_model.model)
        seen.append((optimizer.param_groups[0]["lr"], handle.progress))

    with register_optimizer_step_post_hook(record):
        assert train_in_memory(setup, steps, lambda: len(seen) / 5) == 5
    np.testing.assert_allclose(seen, [(0.01 * (1 - i / 5), i / 5) for i in range(5)])
    assert steps.seen == [1, 2, 3, 4, 5]
    assert train_in_memory(setup, Reporter(), lambda: 0.0) == 20
    assert train_in_memory(setup, Reporter(), lambda: 1.5) == 0


@pytest.mark.parametrize("error", [KeyboardInterrupt, DivergedError])
def test_the_model_is_left_plain_however_training_ends(setups, error):
    setup = prepare(setups["bert"], method="rdrop")
    model = setup.task_model.model
    if error is DivergedError:
        model.classifier.bias.data.fill_(torch.nan)
    with pytest.raises(error):
        train_in_memory(setup, Steps(stop_at=2))
    with pytest.raises(TorchdropError):
        td.handle_of(model)
    assert not any(module.training for module in model.modules())
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_probe_is_the_start_and_shortens_the_run(setups):
    setup = prepare(setups["bert"], head="probe", epochs=None)
    assert 100 <= setup.steps <= 150
    assert len(setup.probe.head.logits) == len(setup.corpus.splits["train"])
    assert scores_of(setup.corpus, answers_on(setup, "train"))["accuracy"] > 0.8


def test_fine_tuning_starts_from_a_softened_probe(setups):
    with pytest.raises(TorchdropError, match="needs --head probe"):
        prepare(setups["bert"], probe_temperature=3.5)
    setup = prepare(setups["bert"], head="probe", probe_temperature=3.5)
    softened = setup.task_model.model.classifier.weight
    torch.testing.assert_close(3.5 * softened, setup.probe.head.weights[-1])


@pytest.mark.parametrize(("labels", "extra"), [(("awful", "great"), 2), (("1", "2"), 0)])
def test_class_names_that_help_the_probe_are_trained_on(setups, tmp_path, labels, extra):
    # Few rows have the word that names their class, so a fold may be fitted without it.
    rows = [f"{word} {label},{label}" for label in labels for word in ("film", "plot")]
    rows += [f"{word},{labels[i % 2]}" for i, word in enumerate(["the", "it", "was", "very"])]
    (tmp_path / "few.csv").write_text("\n".join(["text,label", *rows]))
    flags = {"train": tmp_path / "few.csv", "task": "classification", "holdout": 0}
    setup = prepare(setups["bert"], head="probe", **flags)
    trained_on = setup.batches().rows
    assert sorted(setup.sampler) == list(range(8 + extra))
    decode, names = setup.task_model.processor.decode, setup.task_model.model.config.id2label
    added = [trained_on[i] for i in range(8, len(trained_on))]
    assert [decode(list(row["input_ids"][0][1:-1])) for row in added] == list(labels[:extra])
    assert [names[row["labels"]] for row in added] == list(labels[:extra])


def test_a_probe_is_refused_where_there_can_be_none(setups):
    with pytest.raises(TorchdropError, match="--head probe cannot be used"):
        prepare(setups["t5"], head="probe")


def applied(settings, **changes):
    return Training(prepare(settings, **changes), Reporter())


def test_strength_scales_the_rates_of_a_method_that_sets_any(setups):
    halved = applied(setups["bert"], method="dropout:p=0.4", strength="0.5")
    assert {site.rate for site in halved.handle.sites} == {0.2}
    assert applied(setups["bert"], method="default", strength="auto").strength is None


def test_auto_strength_is_repeatable_and_says_when_it_fails(setups):
    settings = replace(setups["bert"], method="dropout:p=0.1", strength="auto")
    first, second = (applied(settings, head="probe") for _ in range(2))
    assert first.strength == second.strength == first.handle.strength != 1
    with pytest.warns(TorchdropWarning, match="--head probe"):
        assert applied(settings).strength == 1
