from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torchdrop.study.fitting.candidates import FINE_TUNED, METHODS, REGULARISED, UNLABELLED, guesses
from torchdrop.study.fitting.held_out import FoldResult
from torchdrop.study.fitting.jobs import _fits

from tests import families
from torchdrop.data.examples import Examples
from torchdrop.study.budget import parse_budget
from torchdrop.study.fitting.plan import ModelProfile, Plan, make_plan
from torchdrop.study.fitting.recipes import Recipes
from torchdrop.study.fitting.request import FitRequest
from torchdrop.study.fitting.trials import Trials
from torchdrop.tasks.common.language import is_english


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90s", 90), ("10m", 600), ("1h30m", 5400), ("1.5 min", 90), (45, 45), ("2 hours", 7200)],
)
def test_a_budget_is_read_in_any_usual_form(text, seconds):
    assert parse_budget(text) == seconds


@given(
    rows=st.integers(10, 100_000),
    left=st.floats(10, 10_000),
    workers=st.integers(1, 4),
    update_seconds=st.floats(0.001, 5),
    no_probe=st.sampled_from([None, "No probe."]),
)
def test_a_plan_has_time_for_its_trials_or_has_none(rows, left, workers, update_seconds, no_probe):
    profile = ModelProfile(no_probe, 1e-4, max(150, rows // 4), [], 1, update_seconds, 0.01)
    plan = make_plan(profile, rows, left, workers)
    assert 1 <= plan.depth <= plan.folds and rows / plan.folds <= 1000
    updates = plan.share_of_updates * profile.updates
    assert updates == 0 or 30 <= updates < profile.updates
    assert plan.depth * updates * update_seconds < left


@pytest.mark.parametrize(
    ("text", "english"),
    [
        ("Why has my card not arrived?", True),
        ("turn off the kitchen lights", True),
        ("Was ist in der Tasche, die am Tisch hängt?", False),
        ("¿Por qué no ha llegado mi tarjeta a casa?", False),
        ("我的卡还没有到", False),
    ],
)
def test_english_is_told_from_other_languages(text, english):
    assert is_english(Examples(Path(), [(text,)], ["a"], [1])) == english


def test_fewer_folds_are_used_where_that_lets_unlabelled_rows_be_tried():
    profile = ModelProfile(None, 1e-4, 150, [], 2, 0.2, 0.005)
    depths = [make_plan(profile, 400, 570, 2, dearest).depth for dearest in (1, 4, 40)]
    assert depths == [5, 2, 2]


def trials_in(folder, **given):
    profiles = {"m": ModelProfile(None, 1e-4, 100, [], 0, 1.0, 0.0)}
    request = FitRequest(Path("rows.csv"), folder, 600, given=given)
    recipes = Recipes(request, "accuracy", profiles, Plan(5, 1, 1.0), 500, 0)
    step = UNLABELLED if given else FINE_TUNED
    trials = Trials(folder, recipes, {step: list(METHODS[step])})
    trials.waiting.clear()  # the frozen step
    return trials, recipes


def test_the_unlabelled_step_is_shortened_until_it_fits(tmp_path):
    trials, recipes = trials_in(tmp_path, unlabelled=Path("more.csv"))
    trial = trials.next_trial(lambda trial: recipes.updates(trial.candidate, final=False) < 40)
    assert (trial.candidate.method, trial.candidate.length) == (METHODS[UNLABELLED][0], 0.4)


@pytest.mark.parametrize(("loss", "winner"), [(0.97, 0), (0.95, 1)])
def test_a_first_guess_is_replaced_only_by_a_clear_lead(tmp_path, loss, winner):
    trials, _ = trials_in(tmp_path)
    for value in (1.0, loss):  # on 100 rows, the doubt is 4%
        result = FoldResult(value, 100.0, 1.0, {"row": np.arange(100)}, np.empty(0), np.empty(0))
        trials.add_result(trials.next_trial(lambda _: True), result)
    assert trials.best(FINE_TUNED).number == winner


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("bert", ["moredropl:p=0.3", "moredrop:p=0.1", "unidrop:structure=0"]),
        ("vit", ["patchdropout:p=0.5", "moredropl:p=0.3", "moredrop:p=0.1"]),
        ("resnet", ["moredropl:p=0.3", "moredrop:p=0.1", "droppath"]),
    ],
)
def test_the_first_guesses_suit_the_model(family, expected):
    model = families.build(family)
    suited = [method for method in METHODS[REGULARISED] if _fits(model, method)]
    assert [guess["method"] for guess in guesses(REGULARISED, ["m"], suited)] == expected
