import numpy as np

import torchdrop as td
from tests.inference.conftest import read, reviews, stored, write
from torchdrop.scoring.metrics import MULTILABEL_METRICS
from torchdrop.scoring.threshold import choose_threshold
from torchdrop.study.fitting import trials

MICRO_F1 = MULTILABEL_METRICS[1]


def test_the_threshold_is_the_one_that_parts_the_labels():
    truth = np.random.default_rng(0).random((50, 4)) < 0.3
    threshold, given = choose_threshold(MICRO_F1, np.where(truth, 0.22, 0.17), truth, range(50))
    assert threshold == 0.2 and (given == truth).all()


def test_no_row_chooses_its_own_threshold():
    chances, truth = np.array([[0.3, 0.0]] + [[0.9, 0.0]] * 4), np.array([[True, False]] * 5)
    threshold, given = choose_threshold(MICRO_F1, chances, truth, range(5))
    assert threshold == 0.25 and given[:, 0].tolist() == [False, True, True, True, True]


def test_predict_uses_the_chosen_threshold_unless_it_is_given_one(
    run_of, command, tmp_path, monkeypatch
):
    monkeypatch.setattr(trials, "choose_threshold", lambda _, p, *rest: (0.02, p > 0.02))
    settings, run = stored(run_of("multilabel"))["settings"], tmp_path / "run"
    result = td.study.fit(settings["train"], model=settings["model"], fine_tune=False, out=run)
    texts = [f"{text} {text[:20]}"[:size] for text, _ in reviews(9, 3) for size in (30, 55, 70)]
    data, model = write(tmp_path / "a.csv", [(text,) for text in texts], ("text",)), td.load(run)
    chances, seen = model.predict_proba(texts), []
    for threshold, flags in (0.02, []), (0.9, ["--threshold", 0.9]):
        command("predict", run, data, "--out", tmp_path / "b.csv", *flags)
        seen.append(found := read(tmp_path / "b.csv"))
        given = chances > threshold
        assert [row["prediction"] for row in found] == ["|".join(model.classes_[x]) for x in given]
        expected = np.where(given, chances, 1 - chances).prod(1)
        assert np.allclose([float(row["confidence"]) for row in found], expected, atol=1e-5)
    assert seen[0] != seen[1] and result["fit"]["threshold"] == 0.02
    assert "several labels" in command(
        "predict", run_of("text"), data, "--threshold", 0.3, status=2
    )
