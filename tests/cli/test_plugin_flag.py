import shlex
from pathlib import Path

import pytest

from tests.tasks import tiny
from torchdrop.cli import main

DATA = "--model ./bert --train reviews.csv --method default --max-steps 1 --precision fp32"


@pytest.mark.parametrize(
    "line",
    [
        f"train {DATA} --out new",
        f"compare {DATA} --out new",
        "predict run reviews.csv",
        "inspect --model ./bert",
    ],
)
def test_a_command_imports_each_plugin_and_names_a_missing_one(tmp_path, monkeypatch, capsys, line):
    monkeypatch.chdir(tmp_path)
    tiny.save_text_model(tmp_path / "bert")
    tiny.write_reviews(tmp_path / "reviews.csv")
    if line.startswith("predict"):
        assert main(shlex.split(f"train {DATA} --out run")) == 0
    Path("mine.py").write_text("open('imported', 'w').close()")
    assert main(shlex.split(f"{line} --plugin mine.py --plugin gone.py")) == 2
    assert "--plugin gone.py: there is no such file" in capsys.readouterr().err
    assert Path("imported").exists()
    assert not Path("new").exists()
