import math
import shutil
from pathlib import Path

import numpy as np
import pytest
from pytest import approx

import torchdrop as td
from tests.inference.conftest import read, reviews, sentences, stored, write
from torchdrop.scoring.novelty import Novelty

STRANGE = "zebra zebra zebra"


def test_novelty_is_the_share_of_held_out_rows_that_lie_nearer():
    rng = np.random.default_rng(0)
    known, new, groups = rng.normal(size=(20, 6)), rng.normal(size=(9, 6)), np.arange(20) // 2
    weight, bias, logits = rng.normal(size=(4, 6)), rng.normal(size=4), rng.normal(size=(20, 4))

    def distance(vector, others):
        cosines = [vector @ other / math.hypot(*vector) / math.hypot(*other) for other in others]
        return 1 - np.mean(sorted(cosines)[-3:])

    near = np.array([distance(known[i], known[groups != groups[i]]) for i in range(20)])
    scale = math.log(4) / 2 * near.std() / logits.max(1).std()
    held_out = near - scale * logits.max(1)
    expected = [
        np.mean(held_out < distance(row, known) - scale * max(weight @ row + bias)) for row in new
    ]
    novelty = Novelty.measure(known, groups, np.arange(20), (weight, bias, logits))
    assert novelty.held_out == approx(held_out, abs=1e-3)
    assert list(novelty.of(new)) == expected and len(set(expected)) > 4


def test_fine_tuning_leaves_novelty_as_it_was_and_usual_rows_spread_evenly(
    run_of, setups, tmp_path
):
    tuned, texts = stored(run_of("tuned")), [text for text, _ in reviews(300, 1)]
    flags = {"model": setups["bert"].model, "prefix": "it ", "fine_tune": False}
    td.study.fit(tuned["settings"]["train"], out=tmp_path, **flags)
    before, after = td.load(tmp_path), td.load(run_of("tuned"))
    assert np.abs(before.transform(texts) - after.transform(texts)).max() > 0.3
    assert np.abs(before.novelty(texts) - after.novelty(texts)).mean() < 0.01
    assert after.novelty(texts).mean() == approx(0.5, abs=0.15)
    assert after.novelty([STRANGE]) > 0.95


@pytest.mark.parametrize("kind", ["tuned", "multilabel", "tokens"])
def test_predict_gives_no_answer_above_the_threshold(kind, run_of, command, tmp_path):
    train = Path(stored(run_of(kind))["settings"]["train"])
    usual = " ".join(sentences(1)[0][0]) if kind == "tokens" else read(train)[0]["text"]
    data = write(tmp_path / "a.csv", [(usual,), (STRANGE,)], ("text",))
    printed = command(
        "predict", run_of(kind), data, "--max-novelty", 0.97, "--out", tmp_path / "b.csv"
    )
    first, second = read(tmp_path / "b.csv")
    assert first["prediction"] and not second["prediction"] and "Left 1 of 2" in printed
    assert float(first["novelty"]) <= 0.97 < float(second["novelty"])


def test_the_report_says_what_the_recommended_threshold_costs(run_of, command):
    levels = {level["threshold"]: level for level in stored(run_of("tuned"))["fit"]["novelty"]}
    assert [levels[most]["answered"] for most in (1, 0.95, 0.8)] == [45, 43, 37]
    assert (
        "96% of the usual rows are still answered" in (run_of("tuned") / "report.html").read_text()
    )


def test_a_run_without_novelty_says_why(run_of, command, tmp_path):
    data = write(tmp_path / "a.csv", reviews(3))
    assert "needs a finished fit" in command(
        "predict", run_of("train"), data, "--max-novelty", 0.9, status=2
    )
    assert "from 0 to 1" in command("predict", run_of("text"), data, "--max-novelty", 95, status=2)
    copy = shutil.copytree(run_of("text"), tmp_path / "copy")
    (copy / "novelty.npz").write_bytes(b"cut")
    assert "is damaged" in command("predict", copy, data, "--max-novelty", 0.9, status=2)
    (copy / "novelty.npz").unlink()
    assert "Copy it beside" in command("predict", copy, data, "--max-novelty", 0.9, status=2)
