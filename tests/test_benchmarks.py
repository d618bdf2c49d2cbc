"""The benchmark runs, and its peers are the methods that they stand for. Nothing is timed here."""

import inspect
import re

import pytest
import torch

import torchdrop as td
from benchmarks import checks, graphs, host, measure, peers, steps, workloads
from benchmarks.__main__ import main
from benchmarks.arms import TRANSFORMER_ARMS
from tests import families
from tests.helpers import assert_same, gradients, step


def test_the_table_has_a_row_for_each_arm(monkeypatch):
    tiny = workloads.Workload(
        "{}", lambda: families.build("bert"), lambda n: families.batch("bert", n), 2
    )
    monkeypatch.setitem(workloads.WORKLOADS, "minilm", tiny)
    text = "\n".join(steps.table("minilm", "bf16", 2, None, torch.device("cpu")))
    assert all(f"| {arm.name} |" in text for arm in TRANSFORMER_ARMS[1:])


def test_the_stand_in_counts_the_operations_of_ours_and_of_the_peers(monkeypatch):
    pair = families.build("bert", num_hidden_layers=1), families.batch("bert")
    monkeypatch.setattr(host, "_models", lambda: {"BERT": pair})
    monkeypatch.setattr(host, "_STEPS_A_ROUND", 1)
    rows = [line.strip("| ").split(" | ") for line in list(host.table(2))[4:]]
    counts = {name: float(cell.split(" / ")[1]) for name, cell in rows}
    assert counts["peer: the rates set by hand"] == 1
    assert counts["`MoReDrop()`"] > 1.5 > counts["`MoReDropL()`"]


def test_compiling_is_left_out_when_time_runs_short(monkeypatch):
    tiny = workloads.Workload(
        "{}", lambda: families.build("bert"), lambda n: families.batch("bert", n), 2
    )
    monkeypatch.setitem(workloads.WORKLOADS, "minilm", tiny)
    cpu, over = torch.device("cpu"), graphs.Deadline(0)
    last = list(graphs.table("minilm", ["unidrop"], "fp32", 2, None, cpu, over))[-1]
    assert re.fullmatch(r"\| unidrop \| [\d.]+ ms, .+ \| left out \|", last)


@pytest.mark.parametrize(("name", "specs"), graphs.SUITES["papers"].items())
def test_each_papers_model_takes_its_methods_and_its_batch(name, specs):
    workload = workloads.WORKLOADS[name]
    with torch.device("meta"):
        model, batch = workload.model(), workload.batch(workload.batch_size)
    for spec in specs:
        with td.apply(model, spec) as handle:
            assert handle.sites or "moredrop" in spec
    assert batch.keys() <= inspect.signature(model.forward).parameters.keys()


def test_the_command_runs_its_checks_and_fails_if_one_does(monkeypatch, capsys):
    one_case_each = {name: (check, cases[:1]) for name, (check, cases) in checks.CHECKS.items()}
    monkeypatch.setattr(checks, "CHECKS", one_case_each)
    assert main(["checks", "--device", "cpu"]) == 0
    assert capsys.readouterr().out.count("| 1 | 0 |") == len(one_case_each)
    monkeypatch.setattr(td.MoReDrop, "loss", lambda self, dense, sub: dense.loss + sub.loss)
    assert main(["checks", "--device", "cpu"]) == 1
    assert "FAILED. Loss and gradients follow the formula, moredrop" in capsys.readouterr().out


def test_the_moredrop_peer_takes_our_step_given_the_same_masks(monkeypatch):
    monkeypatch.setattr("torchdrop.engine.patching.masks.has_fast_path", lambda _: False)
    ours, theirs, batch = families.build("bert"), families.build("bert"), families.batch("bert")
    td.apply(ours, td.MoReDrop())
    torch.manual_seed(0)
    loss = peers.moredrop(theirs)(batch)
    assert_same((loss.detach(), gradients(theirs, loss)), step(ours, batch))


def test_peak_memory_counts_what_is_alive_at_once():
    def work():
        for _ in range(5):
            torch.ones(1000) + 1

    assert measure.peak_bytes(work, [torch.ones(500)], torch.device("cpu")) == pytest.approx(10_000)
