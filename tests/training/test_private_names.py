import re
from importlib.metadata import version

import pytest
import sacrebleu
from accelerate import PartialState
from transformers import Trainer

from torchdrop import private_names
from torchdrop.errors import TorchdropError
from torchdrop.tasks.translation import bleu
from torchdrop.training import distributed
from torchdrop.training.run import run
from torchdrop.training.trainer import RunTrainer


def names_what_is_gone(package, name):
    message = rf"{package} {re.escape(version(package))} has no \w+\.{name}, "
    return pytest.raises(TorchdropError, match=message)


def test_every_private_method_that_we_override_is_checked():
    private = {name for name in vars(RunTrainer) if re.match("_[a-z]", name)}
    overridden = {name for name in private if hasattr(Trainer, name)}
    assert "_save" in overridden
    assert overridden <= set(private_names.TRAINER_METHODS.names)


def test_a_trainer_without_a_method_that_we_override_is_refused(setups, tmp_path, monkeypatch):
    monkeypatch.delattr(Trainer, "_run_epoch")
    with names_what_is_gone("transformers", "_run_epoch"):
        run(setups["bert"], tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_trainer_without_an_attribute_that_we_set_is_refused(setups, tmp_path, monkeypatch):
    def renamed(trainer, **arguments):
        initialise(trainer, **arguments)
        del trainer._loss_shifts_labels

    initialise = Trainer.__init__
    monkeypatch.setattr(Trainer, "__init__", renamed)
    with names_what_is_gone("transformers", "_loss_shifts_labels"):
        run(setups["bert"], tmp_path)


def test_a_sacrebleu_that_cannot_count_is_refused(setups, tmp_path, monkeypatch):
    monkeypatch.delattr(sacrebleu.metrics.base.Metric, "_extract_corpus_statistics")
    bleu._scorer.cache_clear()
    with names_what_is_gone("sacrebleu", "_extract_corpus_statistics"):
        run(setups["t5"], tmp_path)


def test_an_accelerate_that_cannot_be_reset_is_refused_before_connecting(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.delattr(PartialState, "_reset_state")
    with names_what_is_gone("accelerate", "_reset_state"), distributed.process_group():
        pass
