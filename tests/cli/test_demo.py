import json

from torchdrop.cli import demo, main


def test_the_demo_prints_what_it_measured_and_runs_twice(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(demo, "EPOCHS", 0.05)
    assert main(["demo", "--out", str(tmp_path)]) == 0
    capsys.readouterr()
    assert main(["demo", "--out", str(tmp_path)]) == 0
    table = [line.split()[:2] for line in capsys.readouterr().out.splitlines()]
    for method in ("none", "unidrop+moredrop"):
        result = json.loads((tmp_path / method / "result.json").read_text())
        assert result["rows"] == {"train": 1438, "eval": 359, "test": 0}
        assert [method, f"{result['metrics']['accuracy']:.3f}"] in table


def test_the_demo_does_not_replace_a_run_of_the_users(tmp_path, capsys):
    theirs = {"format": 1, "method": "none", "files": [], "settings": {"train": "mine.csv"}}
    (tmp_path / "none").mkdir()
    (tmp_path / "none/result.json").write_text(json.dumps(theirs))
    assert main(["demo", "--out", str(tmp_path)]) == 2
    assert "not the demo's" in capsys.readouterr().err
