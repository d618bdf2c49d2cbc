"""The few-label benchmark keeps its rows apart, and its tables add up. No model is scored here."""

import sys
from collections import Counter

import pytest

from benchmarks.few_labels import results
from benchmarks.few_labels.__main__ import main
from benchmarks.few_labels.process import RunFailedError, watch
from benchmarks.few_labels.sets import SETS, read_csv
from benchmarks.few_labels.suites import SUITES, Suite


@pytest.mark.parametrize("name", SUITES["peers"].sets)
def test_a_sample_has_its_size_and_no_spare_row_is_used_twice(name, data_dir, tmp_path):
    (tmp_path / "test").mkdir()
    dev = SETS[name].write(data_dir, tmp_path, False)
    test = SETS[name].write(data_dir, tmp_path / "test", True)
    sample = read_csv(dev.train)
    assert sample == read_csv(test.train)
    assert set(Counter(label for _, label in sample).values()) == {int(name.split("-")[1])}

    used = {row[0] for row in sample + read_csv(test.scored)}
    spare = [
        row[0] for path in filter(None, [dev.scored, dev.unlabelled]) for row in read_csv(path)
    ]
    assert len(set(spare) - used) == len(spare) == (4500 if dev.unlabelled else 1500)


def test_the_table_shows_the_lead_over_the_best_peer_once_all_have_run(tmp_path):
    path, suite = tmp_path / "results.json", Suite(("trec-32", "sst5-40"), ("a", "b", "c"), 5)
    for name, contender, rows, score in [
        ("trec-32", "a", "dev", 0.1),
        ("trec-32", "a", "dev", 0.9),
        ("trec-32", "a", "test", 0.2),
        ("trec-32", "b", "dev", 0.8),
        ("trec-32", "c", "dev", 0.88),
        ("sst5-40", "a", "dev", 0.4),
        ("sst5-40", "b", "dev", 0.3),
    ]:
        results.add(
            path, {"set": name, "contender": contender, "rows": rows, "budget": 5, "score": score}
        )

    assert len(results.load(path)) == 6
    assert results.tables(results.load(path), suite, "dev", 5).splitlines()[-3:] == [
        "| trec-32 | accuracy | 90.0 | 80.0 | 88.0 | 2.0 |",
        "| sst5-40 | accuracy | 40.0 | 30.0 |  |  |",
        "| Mean |  | 65.0 | 55.0 |  |  |",
    ]


def test_a_stored_run_is_not_repeated(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TORCHDROP_DATA", str(tmp_path))  # a run would find no data there
    path = tmp_path / "results.json"
    results.add(
        path, {"set": "trec-32", "contender": "tfidf", "rows": "dev", "budget": 300, "score": 0.5}
    )
    chosen = ["--sets", "trec-32", "--contenders", "tfidf"]

    assert main([*chosen, "--results", str(path), "--work", str(tmp_path)]) == 0
    assert "| 50.0 |" in capsys.readouterr().out


def test_a_watched_command_reports_its_model_or_its_error(tmp_path):
    out = tmp_path / "out"
    with pytest.raises(RunFailedError, match="no such flag"):
        watch([sys.executable, "-c", "raise SystemExit('no such flag')"], out)
    save = "import os, sys; os.makedirs(sys.argv[1])"
    measured = watch([sys.executable, "-c", save, out / "model"], out)
    assert measured["first_model_seconds"] <= measured["seconds"]
