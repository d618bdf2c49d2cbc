import json

import pytest

from torchdrop.cli import main
from torchdrop.study.comparison import outputs
from torchdrop.study.runner import jobs, local


@pytest.fixture
def performed(monkeypatch):
    """The runs that were done. They stay in this process, as a worker takes seconds to start."""
    import torch

    slots, threads = [], torch.get_num_threads()

    def here(waiting, at_once):
        for job in waiting:
            slots.append(job.slot)
            yield job, jobs.perform(job)

    monkeypatch.setattr(local, "run_locally", here)
    yield slots
    torch.set_num_threads(threads)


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
