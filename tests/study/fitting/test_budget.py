"""``fit`` keeps its budget. The clock is injected, and only the work that is done moves it."""

import json
import random

import pytest

from tests.study.fitting.test_fit import steps, write
from tests.tasks import tiny
from torchdrop.errors import TorchdropError
from torchdrop.linear_probe import solver
from torchdrop.study.budget import parse_budget
from torchdrop.study.fitting import candidate, encoders, refit, search
from torchdrop.tasks.common.encoders import Encoder


@pytest.fixture
def timed(fit, machine, monkeypatch):
    """Run a fit that only its budget ends, and check that it overruns by less than a tenth."""
    monkeypatch.setattr(search, "MOST_TRIALS", 1000)
    monkeypatch.setattr(refit, "MOST_SEEDS", 4)

    def timed(budget, **flags):
        started = machine.time
        result = fit(budget=budget, **{"max_steps": None} | flags)
        assert machine.time - started < 1.1 * budget and result["fit"]["finished"]
        return result

    return timed


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90s", 90), ("10m", 600), ("1h30m", 5400), ("1.5 min", 90), (45, 45), ("2 hours", 7200)],
)
def test_a_budget_is_read_in_any_usual_form(text, seconds):
    assert parse_budget(text) == seconds


@pytest.mark.parametrize(
    ("budget", "stated", "trials"),
    [(20, "Frozen", 0), (70, "Frozen", 0), (130, "Fine-tuned", 1), (350, "Fine-tuned", 2)],
)
def test_less_time_gives_up_candidates_and_never_rows(timed, machine, budget, stated, trials):
    result = timed(budget)
    fit = result["fit"]
    assert (fit["held_out_step"], fit["trials"], fit["held_out_rows"]) == (stated, trials, 60)
    assert result["steps"] == (0 if budget == 20 else 30) and result["rows"]["train"] == 60
    assert fit["seconds"] == pytest.approx(machine.time, abs=0.1)


def test_a_score_that_is_the_frozen_models_is_not_given_as_the_saved_models(timed, tmp_path):
    result = timed(70)
    ladder = steps(result)
    assert ladder["Fine-tuned"]["kept"] and ladder["Final"]["score"] is None
    assert result["metrics"] is None
    assert result["frozen_metrics"]["accuracy"] == result["fit"]["score"]
    assert "the frozen model's score" in " ".join(repr(result).split())
    assert "Held-out rows" not in (tmp_path / "out/model/README.md").read_text()


@pytest.mark.parametrize(("begins", "factor"), [(0, 3), (15, 6), (60, 2), (140, 6), (175, 3)])
def test_a_busy_process_that_starts_at_any_time(timed, machine, tmp_path, begins, factor):
    tiny.write_reviews(tmp_path / "test.csv", 200, seed=1)
    machine.slowdown = lambda time: factor if time >= begins else 1
    assert timed(200, test=tmp_path / "test.csv")["fit"]["held_out_rows"] == 60


def test_updates_that_the_user_fixed_give_way_to_the_clock_with_a_note(timed, machine, setups):
    result = timed(60, max_steps=500, head="random")
    assert 40 < result["steps"] < 60
    assert any("Time ran out" in note for note in result["fit"]["notes"])


def test_a_thousand_classes(timed, machine, tmp_path, monkeypatch):
    rng, loss = random.Random(0), solver._LogisticFolds._loss
    rows = [(" ".join(rng.choices(tiny.FILLER, k=20)), i % 1000) for i in range(2000)]
    monkeypatch.setattr(solver._LogisticFolds, "_loss", lambda *a: machine.work(1) or loss(*a))
    machine.row_seconds = 0.005
    result = timed(60, train=write(tmp_path / "a.csv", rows), task="classification")
    assert len(result["labels"]) == 1000 and result["rows"]["train"] >= 1500


def test_rows_too_slow_to_embed_still_give_a_model_from_a_sample(timed, machine, tmp_path):
    tiny.write_reviews(tmp_path / "a.csv", 900)
    machine.row_seconds = 0.1
    result = timed(60, train=tmp_path / "a.csv")
    assert 200 < result["rows"]["train"] < 600 and result["fit"]["score"] > 0.8
    assert result["fit"]["held_out_rows"] == result["rows"]["train"]
    assert f"of {result['rows']['train']} rows" in steps(result)["Final"]["detail"]


def test_a_large_file_is_scored_on_some_rows_and_all_steps_on_the_same(timed, machine, tmp_path):
    tiny.write_reviews(tmp_path / "a.csv", 3000)
    machine.row_seconds = 0.002
    result = timed(80, train=tmp_path / "a.csv")
    rows = result["rows"]
    assert rows["train"] + rows["eval"] == 3000 and 200 < rows["eval"] <= 1000
    assert steps(result)["Fine-tuned"]["score"] == result["fit"]["score"]


def test_test_rows_that_there_is_no_time_for_are_sampled(timed, machine, tmp_path):
    tiny.write_reviews(tmp_path / "test.csv", 1000, seed=1)
    machine.row_seconds = 0.05
    result = timed(40, test=tmp_path / "test.csv")
    scored = result["rows"]["test"]
    assert 300 < scored == result["fit"]["scored_rows"] < 800
    assert f"score {scored} of the 1,000 test rows" in result["fit"]["notes"][-1]


def test_adding_test_rows_never_trades_a_fine_tuned_model_for_a_frozen_one(
    timed, machine, tmp_path
):
    assert timed(70)["steps"] == 30
    weights = (tmp_path / "out/model/model.safetensors").read_bytes()
    tiny.write_reviews(tmp_path / "test.csv", 2000, seed=1)
    assert timed(70, test=tmp_path / "test.csv")["test_metrics"] is None
    assert (tmp_path / "out/model/model.safetensors").read_bytes() == weights
    assert timed(200, test=tmp_path / "test.csv")["rows"]["test"] == 2000


def test_a_final_run_that_is_cut_far_short_gives_way_to_a_folds_model(
    timed, jobs, machine, monkeypatch
):
    def slow_down(job):
        machine.update_seconds = 1 if job.held_out else 12

    jobs.before = slow_down
    monkeypatch.setattr(search, "MOST_TRIALS", 1)
    result = timed(200, head="random", max_steps=20)
    assert jobs.final[0].updates < 10 and (result["steps"], result["rows"]["train"]) == (20, 48)
    assert "an earlier model is kept" in result["fit"]["notes"][-1]


def test_a_named_model_that_there_was_no_time_for_gets_a_note(timed, setups, tmp_path):
    other = str(tiny.save_text_model(tmp_path / "other"))
    notes = timed(40, model=[setups["bert"].model, other], head="random")["fit"]["notes"]
    assert f"{other} was not tried" in notes[-1]


def test_unlabelled_rows_that_there_is_no_time_for_get_a_note(timed, tmp_path):
    tiny.write_reviews(tmp_path / "more.csv", 100, seed=1)
    result = timed(70, unlabelled=tmp_path / "more.csv")
    assert (result["method"], result["fit"]["held_out_step"]) == ("default", "Frozen")
    assert "The unlabelled rows were not used" in result["fit"]["notes"][-1]


def test_slow_unlabelled_rows_do_not_spoil_the_head(timed, jobs, machine, tmp_path, monkeypatch):
    monkeypatch.setattr(search, "MOST_TRIALS", 2)
    tiny.write_reviews(tmp_path / "more.csv", 1500, seed=1)
    machine.row_seconds = 0.05
    timed(300, unlabelled=tmp_path / "more.csv", max_steps=2)
    plain, with_more = (job.probe.head for job in jobs.on_folds[::5])
    assert with_more.penalty == plain.penalty < 1


@pytest.mark.parametrize("cached_at", [0, 2])
def test_with_the_hub_down_it_waits_once_and_uses_what_is_cached(
    timed, machine, setups, suggest, monkeypatch, cached_at
):
    names, asked = ["acme/one", "acme/two"], []
    names.insert(cached_at, cached := setups["bert"].model)
    suggest(*map(Encoder, names))

    def hub(name, trust):
        asked.append(name)
        machine.work(8)
        raise TorchdropError("The Hub cannot be reached.")

    monkeypatch.setattr(candidate, "local_folder", hub)
    result = timed(60, model=None)
    assert (result["settings"]["model"], asked) == (cached, ["acme/one"])
    assert any("acme/one is left out" in note for note in result["fit"]["notes"])
    assert result["fit"]["seconds"] == pytest.approx(machine.time, abs=0.1)


def test_a_download_is_not_charged(fit, machine, monkeypatch):
    fetched = []
    monkeypatch.setattr(candidate, "is_downloaded", lambda *_: bool(fetched))
    monkeypatch.setattr(candidate, "local_folder", lambda *_: fetched.append(machine.work(500)))
    assert fit(budget=60)["fit"]["seconds"] == pytest.approx(machine.time - 500, abs=0.1)


def test_a_large_encoder_is_tried_only_if_there_is_time_to_fine_tune_it(
    fit, machine, setups, suggest, tmp_path, monkeypatch
):
    monkeypatch.setattr(search, "MOST_TRIALS", 1)
    large = Encoder(str(tiny.save_text_model(tmp_path / "large")), 2, is_large=True)
    suggest(Encoder(setups["bert"].model), large)
    needed = 2 * encoders._RUNS_OF_A_LARGE_ENCODER * 3
    for budget, count in (needed, 1), (2 * needed, 2):
        assert len(fit(model=None, budget=budget, overwrite=True)["fit"]["encoders"]) == count


def test_the_time_of_an_interrupted_command_counts(fit, jobs, machine, tmp_path):
    def stop(job):
        if machine.time > 50:
            raise KeyboardInterrupt

    jobs.before = stop
    with pytest.raises(KeyboardInterrupt):
        fit(budget=200, max_steps=None)
    assert json.loads((tmp_path / "out/search/state.json").read_text())["spent"] > 50
    del jobs.before
    assert fit(budget=200, max_steps=None)["fit"]["seconds"] == pytest.approx(machine.time, abs=0.2)
    assert machine.time < 200
