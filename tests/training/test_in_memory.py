from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests.training.test_run import history
from torchdrop.errors import TorchdropError, TorchdropWarning
from torchdrop.scoring.answers import unpack
from torchdrop.training.folder import RunFolder, read_result
from torchdrop.training.inputs import divide, read, resolve_metric
from torchdrop.training.reporter import Reporter
from torchdrop.training.result import publish, result_of
from torchdrop.training.run import run
from torchdrop.training.session import Training
from torchdrop.training.setup import set_up


def prepare(settings, reporter=None, **changes):
    settings = replace(settings, **changes)
    corpus = divide(read(settings), settings)
    setup = set_up(resolve_metric(settings, corpus), corpus, Reporter())
    return Training(setup, reporter or Reporter())


def evaluated_steps(out):
    return [line["step"] for line in history(out) if "eval_loss" in line]


def test_the_weights_do_not_depend_on_which_epochs_are_evaluated(setups, tmp_path):
    settings = replace(setups["bert"], method="unidrop", epochs=6)
    run(settings, tmp_path / "few")
    run(replace(settings, eval_every=3), tmp_path / "each")
    assert evaluated_steps(tmp_path / "few") == [6, 12, 18]
    assert evaluated_steps(tmp_path / "each") == [3, 6, 9, 12, 15, 18]
    quick = prepare(settings)
    quick.predict("eval")
    quick.train_quickly()
    trained, folder = quick.score(), RunFolder(tmp_path / "quick", overwrite=False)
    with folder.claim():
        publish(folder, quick.setup, trained, result_of(quick.setup, trained))
    assert evaluated_steps(tmp_path / "quick") == []

    first, *others = (tmp_path / name for name in ("each", "few", "quick"))
    for other in others:
        weights = [load_file(out / "model/model.safetensors") for out in (first, other)]
        torch.testing.assert_close(*weights, atol=0, rtol=0)
        for field in "metrics", "steps", "kept_step", "files":
            assert read_result(other)[field] == read_result(first)[field]
        np.testing.assert_equal(unpack(other / "answers.npz"), unpack(first / "answers.npz"))
    assert "model/README.md" in read_result(first)["files"]


def test_an_untrained_model_predicts_in_the_order_of_the_split(setups):
    training = prepare(setups["bert"], holdout=0)
    task_model, rows = training.setup.task_model, training.setup.splits["train"].rows
    prediction, batch = training.predict("train"), task_model.collate(list(rows))
    assert prediction.label_ids.tolist() == batch["labels"].tolist()
    expected = task_model.model(**batch).logits.detach().numpy()
    np.testing.assert_allclose(prediction.predictions, expected, atol=1e-5)
    trained = training.score()
    assert (trained.steps, trained.splits, trained.history) == (0, {}, [])


def test_a_probe_is_the_start_and_shortens_the_run(setups):
    training = prepare(setups["bert"], head="probe", epochs=None)
    assert 100 <= training.setup.steps <= 150
    assert len(training.setup.probe.head.logits) == 48
    assert training.scores_of(training.answers("train"))["accuracy"] > 0.8


def test_fine_tuning_starts_from_a_softened_probe(setups):
    with pytest.raises(TorchdropError, match="needs --head probe"):
        prepare(setups["bert"], probe_temperature=3.5)
    setup = prepare(setups["bert"], head="probe", probe_temperature=3.5).setup
    softened = setup.task_model.model.classifier.weight
    torch.testing.assert_close(3.5 * softened, setup.probe.head.weights[-1])


@pytest.mark.parametrize(("labels", "extra"), [(("awful", "great"), 2), (("1", "2"), 0)])
def test_class_names_that_help_the_probe_are_trained_on(setups, tmp_path, labels, extra):
    # Few rows have the word that names their class, so a fold may be fitted without it.
    rows = [f"{word} {label},{label}" for label in labels for word in ("film", "plot")]
    rows += [f"{word},{labels[i % 2]}" for i, word in enumerate(["the", "it", "was", "very"])]
    (tmp_path / "few.csv").write_text("\n".join(["text,label", *rows]))
    flags = {"train": tmp_path / "few.csv", "task": "classification", "holdout": 0}
    setup = prepare(setups["bert"], head="probe", **flags).setup
    trained_on, _ = setup.training_rows(with_unlabelled=False)
    assert sorted(setup.sampler) == list(range(8 + extra))
    decode, names = setup.task_model.processor.decode, setup.task_model.model.config.id2label
    added = [trained_on[i] for i in range(8, len(trained_on))]
    assert [decode(row["input_ids"][1:-1]) for row in added] == list(labels[:extra])
    assert [names[row["labels"]] for row in added] == list(labels[:extra])


@pytest.mark.parametrize("family", ["bert", "vit", "t5"])
def test_predictions_before_training_are_the_trainers(setups, tmp_path, family):
    training = prepare(setups[family])
    plain = training.predict("eval")
    assert not hasattr(training.setup.task_model.model, "_is_accelerate_prepared")
    training.build_trainer(tmp_path, None)
    theirs = training.predict("eval")
    np.testing.assert_allclose(plain.predictions, theirs.predictions, atol=1e-5)
    np.testing.assert_equal(plain.label_ids, theirs.label_ids)


def test_a_probe_is_refused_where_there_can_be_none(setups):
    with pytest.raises(TorchdropError, match="--head probe cannot be used"):
        prepare(setups["t5"], head="probe")


def test_strength_scales_the_rates_of_a_method_that_sets_any(setups):
    halved = prepare(setups["bert"], method="dropout:p=0.4", strength="0.5")
    assert {site.rate for site in halved.handle.sites} == {0.2}
    assert prepare(setups["bert"], method="default", strength="auto").strength is None


def test_auto_strength_is_repeatable_and_says_when_it_fails(setups):
    settings = replace(setups["bert"], method="dropout:p=0.1", strength="auto")
    first, second = (prepare(settings, head="probe") for _ in range(2))
    assert first.strength == second.strength == first.handle.strength != 1
    with pytest.warns(TorchdropWarning, match="--head probe"):
        assert prepare(settings).strength == 1
