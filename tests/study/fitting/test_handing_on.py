"""What is needed to predict holds no text of a training row."""

import csv
import json
import shutil

from torchdrop.cli import main


def test_the_result_and_the_model_predict_alone_and_hold_no_row(fit, setups, tmp_path, capsys):
    with setups["bert"].train.open() as file:
        rows = list(csv.reader(file))[1:]
    labels = sorted({label for _, label in rows})
    with (data := tmp_path / "rows.csv").open("w", encoding="cp1252", newline="") as file:
        written = (
            (f"{text} zoé{i}@example.org", label if i % 5 else labels[label == labels[0]])
            for i, (text, label) in enumerate(rows)
        )
        csv.writer(file).writerows([("text", "label"), *written])
    result, out, copy = fit(data, fine_tune=False), tmp_path / "out", tmp_path / "copy"
    assert "@example.org" in result["fit"]["analysis"]["mistakes"][0]["input"]
    assert main(["report", str(out)]) == 0
    assert "@example.org" in capsys.readouterr().out

    shutil.copytree(out / "model", copy / "model")
    shutil.copy(out / "result.json", copy)
    for file in (file for file in copy.rglob("*") if file.is_file()):
        assert b"example.org" not in file.read_bytes()
    stored = json.loads((copy / "result.json").read_bytes())
    assert "zoé" not in str(stored)
    assert main(["predict", str(copy), str(data)]) == main(["report", str(copy)]) == 0

    stored["fit"]["finished"] = False
    (copy / "result.json").write_text(json.dumps(stored))
    assert main(["predict", str(copy), str(data)]) == 0
    assert "has not finished" in capsys.readouterr().err
