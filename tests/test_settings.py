import math
from pathlib import Path

import pytest

from torchdrop.errors import TorchdropError
from torchdrop.settings import FLAGS, Settings, flag, value_types

NUMBERS = [name for name in FLAGS if value_types(name)[0] in (int, float)]


def settings(**values):
    return Settings(model="model", train=Path("train.csv"), method="default", **values)


@pytest.mark.parametrize("name", NUMBERS)
def test_every_number_has_bounds_and_the_error_names_its_flag(name):
    for value in (-1, math.nan, math.inf):
        with pytest.raises(TorchdropError, match=f"^{flag(name)} must be .*, not {value}"):
            settings(**{name: value})


def test_the_ends_of_a_range_are_accepted():
    made = settings(warmup=0, weight_decay=0, label_smoothing=0, workers=0, seed=2**32 - 1)
    assert (made.warmup, made.seed) == (0, 2**32 - 1)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"lr": 0}, "--lr must be a number above 0"),
        ({"split_seed": 2**32}, "--split-seed must be from 0 to 4294967295"),
        ({"schedule": "cosin"}, "--schedule cannot be 'cosin'. Did you mean 'cosine'"),
        ({"keep": "worst"}, "The choices are: best, last"),
        ({"augment": ("crop", "flop")}, "Did you mean 'flip'"),
        ({"augment": ("none", "flip")}, "cannot be combined"),
        ({"fold": "1/1"}, "such as 2/5"),
        ({"fold": "3/2"}, "such as 2/5"),
        ({"fold": "2/5", "eval": Path("dev.csv")}, "in place of --eval"),
        ({"source": "en", "target": "en"}, "both 'en'"),
        ({"holdout": 0, "keep": "best"}, "--keep best needs rows to evaluate on"),
        ({"holdout": 0, "eval_every": 5}, "--eval-every needs rows to evaluate on"),
        ({"holdout": 0.3, "eval": Path("dev.csv")}, "--holdout and --eval"),
        ({"strength": "strong"}, "auto or a number"),
        ({"strength": "nan"}, "auto or a number"),
    ],
)
def test_a_bad_value_is_refused_by_name(values, message):
    with pytest.raises(TorchdropError, match=message):
        settings(**values)


def test_the_split_seed_chooses_the_rows_even_when_it_is_0():
    assert settings(seed=3).data_seed == 3
    assert settings(seed=3, split_seed=0).data_seed == 0
