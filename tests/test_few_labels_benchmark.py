"""The few-label benchmark keeps its rows apart, and its tables add up. No model is scored here."""

import sys
from collections import Counter

import pytest

from benchmarks.few_labels import results
from benchmarks.few_labels.__main__ import main
from benchmarks.few_labels.portfolio import with_wrong_labels
from benchmarks.few_labels.process import RunFailedError, watch
from benchmarks.few_labels.sets import SETS, read_csv, with_near_copies
from benchmarks.few_labels.suites import FEW_SHOT_SETS, Suite


@pytest.mark.parametrize("name", FEW_SHOT_SETS)
def test_a_sample_has_its_size_and_no_spare_row_is_used_twice(name, data_dir, tmp_path):
    (tmp_path / "test").mkdir()
    dev = SETS[name].write(data_dir, tmp_path, False, 0)
    test = SETS[name].write(data_dir, tmp_path / "test", True, 0)
    sample = read_csv(dev.train)
    assert sample == read_csv(test.train)
    assert set(Counter(label for _, label in sample).values()) == {int(name.split("-")[1])}

    used = {row[0] for row in sample + read_csv(test.scored)}
    spare = [
        row[0] for path in filter(None, [dev.scored, dev.unlabelled]) for row in read_csv(path)
    ]
    assert len(set(spare) - used) == len(spare) == (4500 if dev.unlabelled else 1500)


def stored(name, contender, score, draw=0, machine="one"):
    key = {"set": name, "draw": draw, "contender": contender, "rows": "dev", "budget": 300}
    key["threads"] = 1
    costs = dict.fromkeys(["calibration_error", "seconds", "first_model_seconds", "peak_gb"])
    stated = {"stated": 0.5, "stated_interval": [0.4, 0.6], "stated_step": "Fine-tuned"}
    return key | costs | stated | {"machine": machine, "score": score, "encoder": ["a/b", ""]}


def test_a_lead_pairs_runs_of_one_machine_and_counts_each_set_once(tmp_path):
    path, suite = tmp_path / "results.json", Suite(("trec-32", "sst5-40"), ("a", "b", "c"), 300)
    for run in [
        stored("trec-32", "a", 0.1),
        stored("trec-32", "a", 0.9),
        stored("trec-32", "b", 0.8),
        stored("trec-32", "c", 0.88),
        stored("trec-32", "a", 0.8, draw=1),
        stored("trec-32", "b", 0.8, draw=1),
        stored("sst5-40", "a", 0.4),
        stored("sst5-40", "b", 0.37),
        stored("sst5-40", "c", 0.1, machine="another"),
    ]:
        results.add(path, run)

    lines = results.tables(results.load(path), suite, "dev", 300).splitlines()
    assert "| trec-32 | 1 | 90.0 | 80.0 | 88.0 |" in lines
    # The two sets' leads are 5 and 3, so the standard error is 1, and t is 12.7.
    assert "| b | 2 | +4.0 [-8.7, +16.7] |" in lines and "| c | 1 | +2.0 |" in lines


def test_a_stored_run_is_not_repeated(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TORCHDROP_DATA", str(tmp_path))  # a run would find no data there
    results.add(path := tmp_path / "results.json", stored("trec-32", "tfidf", 0.5))
    chosen = ["--sets", "trec-32", "--contenders", "tfidf", "--draws", "1", "--machine", "one"]

    assert main([*chosen, "--threads", "1", "--results", str(path), "--work", str(tmp_path)]) == 0
    assert "| 50.0 |" in capsys.readouterr().out


def test_wrong_labels_and_near_copies_have_their_shares():
    rows = [(f"text number {i}", "abc"[i % 3]) for i in range(60)]
    changed = with_wrong_labels(rows, 0.15, 0)
    assert sum(old != new for old, new in zip(rows, changed, strict=True)) == 9
    assert (
        len(set(with_near_copies(rows, 0)) & set(rows)) == 60 == len(with_near_copies(rows, 0)) - 30
    )


def test_a_watched_command_reports_its_model_or_its_error(tmp_path):
    out = tmp_path / "out"
    with pytest.raises(RunFailedError, match="no such flag"):
        watch([sys.executable, "-c", "raise SystemExit('no such flag')"], out)
    save = "import os, sys; os.makedirs(sys.argv[1])"
    measured = watch([sys.executable, "-c", save, out / "model"], out)
    assert measured["first_model_seconds"] <= measured["seconds"]
