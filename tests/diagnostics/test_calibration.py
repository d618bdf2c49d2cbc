import copy
import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchdrop as td
from tests import families
from tests.helpers import record_outputs, zero_share


@pytest.fixture(scope="module")
def learnt():
    torch.manual_seed(0)
    x = torch.randn(2048, 6)
    y = x[:, :3].argmax(1)
    model = nn.Sequential(nn.Linear(6, 32), nn.BatchNorm1d(32), nn.Dropout(0), nn.Linear(32, 3))
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    for _ in range(150):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    return model, x, y


def test_strength_scales_every_rate_that_was_set_and_no_other():
    model = families.build("bert")
    handle = td.apply(model, td.UniDrop())
    rates = [site.rate for site in handle.sites]
    handle.strength = 0.5
    assert [site.rate for site in handle.sites] == [rate / 2 for rate in rates]
    handle.strength = 100
    assert {site.rate for site in td.handle_of(copy.deepcopy(model)).sites} == {0.9}
    handle.strength = 3
    query = record_outputs(model.bert.encoder.layer[0].attention.self.query)
    embedded = record_outputs(model.bert.embeddings)
    for _ in range(8):
        model(**families.batch("bert", size=32))
    assert zero_share(query) == pytest.approx(0.3, abs=0.02)
    assert zero_share(embedded) == pytest.approx(0.1, abs=0.02)


def test_strength_is_saved_and_is_1_in_an_older_state():
    first, second = (td.apply(families.mlp(0.2), "dropout:p=0.2") for _ in range(2))
    first.strength = 2
    saved = json.loads(json.dumps(first.state_dict()))
    second.load_state_dict(saved)
    assert second.sites[0].rate == 0.4
    del saved["strength"]
    second.load_state_dict(saved)
    assert second.strength == 1
    with pytest.warns(td.TorchdropWarning, match="does nothing"):
        td.apply(families.mlp(0.2), "moredrop").strength = 2


@pytest.mark.parametrize(("p", "gap"), [(0.05, 0.5), (0.8, 0.1)])
def test_the_measured_gap_is_the_one_asked_for_and_nothing_else_changes(learnt, p, gap):
    model, x, y = copy.deepcopy(learnt)
    handle = td.apply(model, td.MoReDrop(p), loss_fn=F.cross_entropy)
    weights, stream = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    strength = td.calibrate(model, DataLoader(TensorDataset(x, y), 256, shuffle=True), gap)
    assert handle.strength == strength != 1
    assert model.training and torch.equal(torch.get_rng_state(), stream)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    model(x.repeat(8, 1), labels=y.repeat(8))
    assert handle.metrics["gap"] == pytest.approx(gap, rel=0.25)


@pytest.mark.parametrize(
    ("spec", "batches", "message"),
    [
        ("unidrop", [families.batch("bert")], "cannot reach 50.*untrained"),
        ("moredrop", [families.batch("bert")], "no rate above 0"),
        ("unidrop", [families.batch("bert")["input_ids"]], "needs a loss"),
        ("unidrop", [], "at least one batch"),
    ],
)
def test_what_cannot_be_calibrated_is_an_error_that_changes_nothing(spec, batches, message):
    model = families.build("bert")
    handle = td.apply(model, spec)
    with pytest.raises(td.TorchdropError, match=message):
        td.calibrate(model, batches, gap=50)
    assert handle.strength == 1


def test_moredrop_warns_once_where_tanh_is_flat_and_not_once_calibrated(learnt):
    model, x, y = copy.deepcopy(learnt)
    handle = td.apply(model, td.MoReDrop(0.95), loss_fn=F.cross_entropy)
    with handle, pytest.warns(td.TorchdropWarning, match=r"td\.calibrate") as caught:
        for _ in range(30):
            model(x, labels=y)
    assert len(caught) == 1
    handle = td.apply(model, td.MoReDrop(0.95), loss_fn=F.cross_entropy)
    td.calibrate(model, [(x, y)])
    for _ in range(3):
        model(x, labels=y)
    assert handle.metrics["gap"] < 1
