"""``--compile``: the batches' shapes, the graphs that they take, and resuming."""

import copy

import pytest
import torch

from tests.loops.test_one_graph import Graphs, needs_one_graph
from tests.training.conftest import prepare
from tests.training.test_run import Steps
from torchdrop.errors import TorchdropError
from torchdrop.study.timing import measure_speed
from torchdrop.training.reporter import Reporter
from torchdrop.training.session import Training


@pytest.fixture
def graphs(monkeypatch):
    graphs, real = Graphs(), torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda model, **flags: real(model, backend=graphs, **flags)
    )
    return graphs


@pytest.mark.parametrize("family", ["bert", "t5"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_leaves_a_few_shapes_and_the_same_loss(setups, family, side):
    setup = prepare(setups[family], compile=True, **({"batch_size": 4} if family == "bert" else {}))
    task_model, rows = setup.task_model, setup.splits["train"].rows
    task_model.processor.padding_side, batches, shapes = side, setup.batches(), set()
    for (order,) in batches.order(0):
        (padded,) = next(batches.load([[order]]))
        plain = task_model.collate([rows[i] for i in order])
        assert padded["input_ids"].shape[-1] in setup.shapes.widths
        real = [batch["input_ids"][batch["attention_mask"] == 1] for batch in (padded, plain)]
        assert torch.equal(*real)
        if side == "right" or family == "t5":  # BERT's positions count from the left
            torch.testing.assert_close(*(task_model.model(**b).loss for b in (padded, plain)))
        else:
            assert padded["attention_mask"][:, -1].all()
        shapes |= {tuple(x.shape for x in padded.values())} if setup.is_full(padded) else set()
    assert 0 < len(shapes) <= len(setup.shapes.widths) <= 4


@needs_one_graph
def test_a_run_compiles_each_shape_once_and_resumes_exactly(setups, tmp_path, graphs):
    def train(folder, reporter):
        flags = {"method": "unidrop:structure=0.5", "max_steps": 7, "eval_every": 2}
        setup = prepare(setups["vit"], compile=True, batch_size=12, **flags)
        Training(setup, reporter).fit(tmp_path / folder, pause=0)
        return copy.deepcopy(setup.task_model.model.state_dict())

    unbroken = train("unbroken", Reporter())
    assert len(graphs) == 1
    with pytest.raises(KeyboardInterrupt):
        train("broken", Steps(stop_at=5))
    torch.testing.assert_close(train("broken", Reporter()), unbroken, atol=0, rtol=0)


def test_a_missing_compiler_is_named(setups, tmp_path, graphs, monkeypatch):
    def fail(*_):
        raise OSError("no g++")

    monkeypatch.setattr(Graphs, "__call__", fail)
    with pytest.raises(TorchdropError, match=r"needs a C\+\+ compiler.*no g\+\+"):
        Training(prepare(setups["vit"], compile=True), Reporter()).fit(tmp_path)


def test_an_estimate_of_time_compiles_nothing(setups, graphs):
    assert measure_speed(prepare(setups["vit"], compile=True)).update_seconds > 0
    assert not graphs
