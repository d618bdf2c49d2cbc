"""Pickles and handle states of earlier releases open, and go on as they did there."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from pytest import approx

import torchdrop as td
from tests.released import models
from tests.released.checks import FIRST, LATER, only, read

PICKLES = models.PICKLES | models.LATER_PICKLES
each_model = pytest.mark.parametrize(
    ("release", "name"), [(FIRST if name in models.PICKLES else LATER, name) for name in PICKLES]
)


def close(value):
    return approx(value, rel=1e-4, abs=1e-5)


def load(release, name):
    return torch.load(release / "pickles" / f"{name}.pt", weights_only=False)


def next_losses(model, stored):
    return [models.train_step(model, stored["has_loss_fn"], seed) for seed in (2, 3)]


@pytest.fixture
def value(release):
    stored = pickle.loads((release / "pickles" / "values.pkl").read_bytes())
    return lambda name: pickle.loads(stored[name])


@each_model
def test_a_pickled_model_keeps_its_outputs_and_its_handle(release, expected, name):
    model, stored = load(release, name), expected["models"][name]
    handle = td.handle_of(model)
    assert handle.progress == 0.25
    assert handle.metrics == close(stored["metrics"])
    assert models.sites(handle.sites) == stored["sites"]
    assert models.logits(model) == close(stored["logits"])


@each_model
def test_a_pickled_model_trains_on_as_it_did(release, expected, name):
    stored = expected["models"][name]
    assert next_losses(load(release, name), stored) == close(stored["next_losses"])


@each_model
def test_a_pickled_model_can_be_copied_and_saved_again(release, expected, name):
    file, stored = io.BytesIO(), expected["models"][name]
    torch.save(copy.deepcopy(load(release, name)), file)
    file.seek(0)
    model = torch.load(file, weights_only=False)
    assert next_losses(model, stored) == close(stored["next_losses"])


@each_model
def test_the_methods_of_a_pickled_model_can_be_removed(release, name):
    model, plain = load(release, name), PICKLES[name][0]()
    plain.load_state_dict(model.state_dict())
    td.handle_of(model).remove()
    assert models.train_step(model, False, 0) == models.train_step(plain, False, 0)
    assert b"torchdrop" not in pickle.dumps(model)


@each_model
def test_a_stored_state_resumes_on_a_new_model(release, expected, name):
    model, stored = PICKLES[name][0](), expected["models"][name]
    loss_fn = F.cross_entropy if stored["has_loss_fn"] else None
    handle = td.apply(model, stored["spec"], loss_fn=loss_fn)  # Mixout needs the seed's start
    weights = torch.load(release / "pickles" / "weights.pt")[name]
    torch.nn.utils.vector_to_parameters(weights, model.parameters())
    handle.load_state_dict(stored["state"])
    assert handle.progress == 0.25
    assert next_losses(model, stored) == close(stored["next_losses"])


def test_a_removed_handle_stays_removed(release, expected):
    model, handle = load(release, "removed")
    assert handle.sites == []
    handle.remove()
    with pytest.raises(td.TorchdropError, match="removed"), handle.dense():
        pass
    assert models.logits(model) == close(expected["values"]["logits"])
    assert td.apply(model, td.Dropout(0.2)).sites


def test_pickled_methods_equal_new_ones(value):
    methods = value("methods")
    assert len(methods) >= 20
    for spec, parsed in methods.items():
        assert parsed == td.parse(spec)
        assert repr(parsed) == repr(td.parse(spec))
    assert value("schedule") == td.Schedule({0: 0.1, 1: 0.5})
    assert value("pass") == td.Pass(noisy=False, grad=False)


@pytest.mark.parametrize("name", ["result", "output"])
def test_a_pickled_result_keeps_its_loss_and_logits(value, expected, name):
    assert value(name).loss.item() == close(expected["values"]["loss"])
    assert value(name).logits.flatten().tolist() == close(expected["values"]["logits"])


def test_other_pickled_values_open(value, expected):
    assert value("result").squared_error(value("result")) == 0
    assert models.sites(value("sites")) == expected["values"]["sites"]
    for name, numbers in expected["values"]["prediction"].items():
        assert getattr(value("prediction"), name).flatten().tolist() == close(numbers)
    assert "0.3" in repr(value("inspection"))
    assert value("comparison")["recommended"] in repr(value("comparison"))
    assert isinstance(value("error"), td.TorchdropError)


@only(LATER)
def test_a_pickled_fit_result_prints_its_report(release):
    result = pickle.loads((release / "pickles" / "fit_result.pkl").read_bytes())
    assert result == read(release / "fit" / "result.json") | {"out": "fit"}
    assert "moredropl:p=0.3" in repr(result)
