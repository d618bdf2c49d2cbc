import json

from torchdrop.cli import demo, main


def test_the_demo_ends_in_a_report_of_what_it_measured(tmp_path, monkeypatch, capsys, performed):
    monkeypatch.setattr(demo, "STEPS", 2)
    monkeypatch.setattr(demo, "SEEDS", 2)
    assert main(["demo", "--out", str(tmp_path)]) == 0
    printed = capsys.readouterr().out
    found = json.loads((tmp_path / "comparison.json").read_text())
    assert (found["rows"], len(performed)) == (359, 6)
    for arm in found["arms"]:
        assert f"{100 * arm['mean']:.2f}" in printed
        assert arm["method"] in (tmp_path / "report.html").read_text()


def test_the_demo_does_not_replace_a_report_of_the_users(tmp_path, capsys):
    (tmp_path / "report.html").write_text("mine")
    assert main(["demo", "--out", str(tmp_path)]) == 2
    assert "will not be replaced" in capsys.readouterr().err


def test_the_fit_demo_trains_on_a_random_draw_and_shows_its_baseline(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(demo, "BUDGET", 3600)
    monkeypatch.setattr("torchdrop.study.fitting.candidate.Candidate.updates", lambda *_: 1)
    monkeypatch.setattr("torchdrop.study.fitting.search.MOST_TRIALS", 1)
    assert main(["demo", "--fit", "--out", str(tmp_path)]) == 0
    result = json.loads((tmp_path / "result.json").read_text())
    assert result["rows"] == {"train": 300, "eval": 300, "test": 1497}
    # On the file's first 300 rows, which are by few writers, it scores 85%.
    assert float(capsys.readouterr().out.split("same pixels scores ")[1].split("%")[0]) > 92
