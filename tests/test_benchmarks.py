"""The benchmark runs, and its peers are the methods that they stand for. Nothing is timed here."""

import pytest
import torch

import torchdrop as td
from benchmarks import checks, measure, peers, steps, workloads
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
