import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import torchdrop as td
from tests import families
from tests.helpers import IMAGE_NOISES, NOISES, assert_same, step, zero_share

thousandths = st.integers(0, 999).map(lambda n: n / 1000)


@given(st.dictionaries(thousandths, thousandths, min_size=1, max_size=5), st.floats(0, 1))
def test_a_schedule_is_linear_between_its_points_and_level_outside(points, progress):
    expected = np.interp(progress, *zip(*sorted(points.items()), strict=True))
    assert td.Schedule(points)(progress) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("points", [{}, [0.1], {0: 1.0}, {2: 0.1}, {0: "high"}])
def test_a_bad_schedule_is_refused(points):
    with pytest.raises(td.TorchdropError, match="Schedule"):
        td.Schedule(points)


def test_the_measured_rate_follows_progress():
    model = nn.Sequential(nn.Dropout(0.9))
    handle = td.apply(model, "dropout:p=[0:0.4,0.5:0,1:0.4]")
    for handle.progress, rate in ((0, 0.4), (0.25, 0.2), (0.5, 0), (1, 0.4)):
        assert handle.sites[0].rate == pytest.approx(rate)
        assert zero_share([model(torch.ones(20_000))]) == pytest.approx(rate, abs=0.015)


@pytest.mark.parametrize("name", [spec.partition(":")[0] for spec in (*NOISES, *IMAGE_NOISES)])
def test_any_noise_takes_a_schedule(name):
    def spec(rate):
        keys = ("feature", "structure", "data") if name == "unidrop" else ("p",)
        return f"{name}:" + ",".join(f"{key}={rate}" for key in keys)

    family = "resnet" if name in " ".join(IMAGE_NOISES).replace(":", " ").split() else "bert"
    model, batch = families.build(family, dropout=0), families.batch(family)
    plain = step(model, batch)
    with td.apply(model, spec(0.5)):
        fixed = step(model, batch)
    handle = td.apply(model, spec("[0:0,1:0.5]"))
    assert_same(step(model, batch), plain)
    handle.progress = 1
    assert_same(step(model, batch), fixed)


def test_a_schedule_whose_progress_never_moves_warns_once():
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout())
    td.apply(model, td.Dropout(td.Schedule({0: 0.1, 1: 0.0})))
    with pytest.warns(td.TorchdropWarning, match=r"handle\.progress") as caught:
        for _ in range(30):
            model(torch.ones(4))
    assert len(caught) == 1
