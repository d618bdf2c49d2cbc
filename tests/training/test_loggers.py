import json
from dataclasses import replace

import pytest
from transformers import TrainerCallback
from transformers.integrations import integration_utils

from tests.training.test_run import interrupt
from torchdrop.errors import TorchdropError
from torchdrop.training.run import run


def test_a_logger_gets_the_losses_and_scores_and_may_join_at_a_resume(
    setups, tmp_path, monkeypatch
):
    class FileLogger(TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            with (tmp_path / "log").open("a") as file:
                print(json.dumps(logs), file=file)

    monkeypatch.setitem(integration_utils.INTEGRATION_TO_CALLBACK, "file", FileLogger)
    settings = replace(setups["bert"], method="moredrop", max_steps=5)
    interrupt(settings, tmp_path / "run", 4)
    assert not (tmp_path / "log").exists()
    result = run(replace(settings, report_to=("file",)), tmp_path / "run")
    lines = map(json.loads, (tmp_path / "log").read_text().splitlines())
    logged = {name: value for line in lines for name, value in line.items()}
    assert logged["eval_accuracy"] == result["metrics"]["accuracy"]
    assert "torchdrop/gap" in logged


def test_tensorboard_files_outlast_the_checkpoints(setups, tmp_path):
    if not integration_utils.is_tensorboard_available():
        pytest.skip("needs tensorboard or tensorboardX")
    run(replace(setups["bert"], report_to=("tensorboard",), max_steps=2), tmp_path)
    (events,) = (tmp_path / "tensorboard").iterdir()
    assert b"eval/accuracy" in events.read_bytes()


@pytest.mark.parametrize(
    ("name", "message"),
    [("tensorbord", "Did you mean 'tensorboard'"), ("tensorboard", "pip install tensorboard")],
)
def test_an_unknown_or_missing_logger_is_refused(setups, tmp_path, monkeypatch, name, message):
    monkeypatch.setattr(integration_utils, "is_tensorboard_available", lambda: False)
    with pytest.raises(TorchdropError, match=message):
        run(replace(setups["bert"], report_to=(name,)), tmp_path / "run")
