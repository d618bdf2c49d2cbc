import pytest

from torchdrop.cli import main
from torchdrop.training.folder import read_result


@pytest.fixture
def train(setups, tmp_path):
    def train(*flags):
        setup = setups["bert"]
        shared = ["--model", setup.model, "--train", setup.train, "--method", "default"]
        assert (
            main(list(map(str, ["train", *shared, "--max-steps", 2, "--out", tmp_path, *flags])))
            == 0
        )
        return read_result(tmp_path)

    return train


def test_holdout_0_trains_on_every_row_and_the_model_predicts(train, setups, tmp_path, capsys):
    result = train("--holdout", 0, "--batch-tokens", 100)
    assert result["rows"] == {"train": 60, "eval": 0, "test": 0}
    assert (result["metrics"], result["test_metrics"]) == (None, None)
    assert main(["predict", str(tmp_path), str(setups["bert"].train)]) == 0
    assert main(["report", str(tmp_path)]) == 2
    assert "no score to report" in capsys.readouterr().err


def test_holdout_0_still_scores_the_test_file(train, setups, tmp_path, capsys):
    result = train("--holdout", 0, "--test", setups["bert"].train)
    assert result["metrics"] is None
    assert f"Test      accuracy {result['test_metrics']['accuracy']:.4f}" in capsys.readouterr().out
    assert main(["report", str(tmp_path)]) == 0


def test_another_share_is_held_out(train, capsys):
    train("--holdout", 0.1)
    assert "54 train, 6 eval (a held-out 10%)" in capsys.readouterr().out
