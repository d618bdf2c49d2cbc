import pytest
import torch
from torch import nn

import torchdrop as td
from tests import families
from tests.engine.test_dense_pass import HardCoded
from tests.helpers import assert_same, record_calls, record_outputs, step, zero_share
from torchdrop.engine.patching import masks


@pytest.mark.parametrize("family", families.TRANSFORMERS)
def test_a_live_model_drops_as_one_built_with_that_rate(family, monkeypatch):
    drawn, keep_mask = [], masks.keep_mask

    def spy(shape, p):
        drawn.append((tuple(shape), p))
        return keep_mask(shape, p)

    monkeypatch.setattr(masks, "keep_mask", spy)
    live, batch = families.build(family, dropout=0), families.batch(family)
    td.apply(live, td.Dropout(0.3))
    actual, of_live = step(live, batch), drawn.copy()
    drawn.clear()
    built = families.build(family, dropout=0.3)
    td.apply(built, td.LayerDrop(0))
    assert_same(step(built, batch), actual)
    assert drawn == of_live
    assert len(drawn) >= families.LAYERS
    assert {p for _, p in drawn} == {0.3}


def test_the_measured_rate_is_the_setting():
    model = families.build("bert", dropout=0)
    outputs = record_outputs(model.bert.encoder.layer[1].output.dropout)
    td.apply(model, td.Dropout(0.3))
    model(**families.batch("bert", size=128))
    assert zero_share(outputs) == pytest.approx(0.3, abs=0.015)


def test_a_hard_coded_rate_is_set_too():
    model = HardCoded()
    calls = record_calls(model.last)
    td.apply(model, td.Dropout(0.1))
    model(torch.randn(512, 6))
    assert zero_share([calls[0][0]]) == pytest.approx(1 - 0.9**2, abs=0.015)


def test_a_target_without_dropout_gets_it_on_its_output():
    model = nn.Sequential(nn.Linear(6, 64), nn.Dropout(0.2))
    outputs = record_outputs(model[0])
    handle = td.apply(model, td.Dropout(0.5, target="0"))
    final = model(torch.randn(256, 6))
    assert [site.path for site in handle.sites] == ["0"]
    assert zero_share(outputs) == pytest.approx(0.5, abs=0.015)
    assert zero_share([final]) == pytest.approx(1 - 0.5 * 0.8, abs=0.015)


def test_a_targeted_rate_outranks_a_general_one():
    methods = [td.Dropout(0.4, target="embeddings"), td.Dropout(0.2)]
    for ordered in (methods, methods[::-1]):
        rates = {s.path: s.rate for s in td.apply(families.build("bert"), ordered).sites}
        assert rates.pop("bert.embeddings.dropout") == 0.4
        assert set(rates.values()) == {0.2}


def test_dropout_in_place_stays_in_place():
    class Careless(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.drop = nn.Linear(6, 64), nn.Dropout(0.0, inplace=True)

        def forward(self, x):
            x = self.linear(x)
            self.drop(x)
            return x

    model = Careless()
    td.apply(model, td.Dropout(0.5))
    assert zero_share([model(torch.randn(256, 6))]) == pytest.approx(0.5, abs=0.015)
