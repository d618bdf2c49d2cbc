import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import torchdrop as td
from torchdrop.study.budget import Clock
from torchdrop.study.fitting import refit, search, trials, workers
from torchdrop.tasks.common import encoders


class Jobs(list):
    """The trainings that were done, each with its result. ``before`` is called with each."""

    before = staticmethod(lambda job: None)

    @property
    def on_folds(self):
        return [job for job, _ in self if job.held_out]

    @property
    def final(self):
        return [result for job, result in self if not job.held_out]


@pytest.fixture
def jobs(monkeypatch):
    """Keeps a search short, and records its jobs."""
    done, run = Jobs(), workers.Job.run

    def recorded(job, *arguments):
        done.before(job)
        done.append((job, run(job, *arguments)))
        return done[-1][1]

    monkeypatch.setattr(workers.Job, "run", recorded)
    monkeypatch.setattr(search, "MOST_TRIALS", 2)
    monkeypatch.setattr(refit, "MOST_SEEDS", 2)
    return done


@pytest.fixture
def fit(setups, tmp_path, jobs, first_recipe_wins):
    def fit(train=setups["bert"].train, model=setups["bert"].model, budget="1h", **flags):
        usual = {"max_steps": 3} if flags.get("fine_tune", True) else {}
        flags = usual | {"precision": "fp32", "out": tmp_path / "out"} | flags
        return td.study.fit(train, model=model, budget=budget, **flags)

    return fit


@pytest.fixture
def first_recipe_wins(monkeypatch):
    """A few updates of a tiny model could not otherwise be sure to beat its frozen head."""
    monkeypatch.setattr(trials, "is_clearly_better", lambda *_: False)


@pytest.fixture
def suggest(monkeypatch):
    """Sets the encoders that fit chooses among, for any language."""

    def suggest(*given):
        for name in "ENGLISH", "MULTILINGUAL":
            monkeypatch.setattr(encoders, name, given)

    return suggest


class Machine:
    """A clock that only work moves: each update, and each row that passes through a model."""

    def __init__(self):
        self.time, self.update_seconds, self.row_seconds = 0.0, 1.0, 0.01
        self.slowdown = lambda time: 1

    def work(self, seconds):
        self.time += seconds * self.slowdown(self.time)

    def _updated(self, optimizer, *_):
        if not isinstance(optimizer, torch.optim.LBFGS):
            self.work(self.update_seconds)

    def _ran(self, module, inputs, output):
        if type(module).__name__ == "BertEmbeddings" and not torch.is_grad_enabled():
            self.work(self.row_seconds * len(output))


@pytest.fixture
def machine(monkeypatch):
    own = Machine()
    monkeypatch.setattr(
        "torchdrop.study.fitting.api.Clock", lambda budget: Clock(budget, lambda: own.time)
    )
    with (
        register_optimizer_step_post_hook(own._updated),
        torch.nn.modules.module.register_module_forward_hook(own._ran),
    ):
        yield own
