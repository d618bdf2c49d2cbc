import json

import pytest

from torchdrop.cli import main
from torchdrop.study.comparison import outputs


@pytest.fixture
def compare(setups, tmp_path, performed, monkeypatch):
    """Runs the command on the tiny BERT, and gives its comparison.json. It draws no plots."""
    monkeypatch.setattr(outputs, "write_report", lambda comparison, out: out / "report.html")

    def compare(*flags, family="bert", status=0):
        out, setup = tmp_path / "out", setups[family]
        shared = ["--model", setup.model, "--train", setup.train, "--max-steps", 4, "--lr", 3e-3]
        arguments = ["compare", *shared, "--precision", "fp32", "--out", out, *flags]
        assert main(list(map(str, arguments))) == status
        return None if status else json.loads((out / "comparison.json").read_text())

    return compare
