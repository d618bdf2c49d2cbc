import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests import families
from tests.loops.ranks import CASES

# One worker runs them all, so that the two processes start once.
pytestmark = pytest.mark.xdist_group("ranks")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    command = [sys.executable, "-m", "tests.loops.ranks", str(folder)]
    loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    options = {"cwd": Path(__file__).parents[2], "env": os.environ | loopback}
    processes = [subprocess.Popen([*command, str(rank)], **options) for rank in range(2)]
    try:
        assert [process.wait(timeout=400) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("case", CASES, ids=" ".join)
def test_two_ranks_train_and_end_with_equal_weights(ranks, case):
    first, second = (rank[case]["weights"] for rank in ranks)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    start = dict(families.build(case[1]).named_parameters())
    moved = [not torch.equal(weight, start[name]) for name, weight in first.items()]
    assert sum(moved) > 0.8 * len(moved)


@pytest.mark.parametrize(
    "case", [("bert", "layerdrop:p=0.5+moredrop"), ("resnet", "dropblock+moredrop")]
)
def test_sharding_changes_no_weight(ranks, case):
    sharded, whole = (ranks[0][strategy, *case]["weights"] for strategy in ("fsdp", "ddp"))
    torch.testing.assert_close(sharded, whole, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_drop_path_on_the_kept_rows_trains_as_the_masked_form(ranks, strategy):
    spec = "dropout:p=0+droppath:p=0.6"
    kept, masked = (
        ranks[0][strategy, "llama", spec],
        ranks[0]["ddp", "llama", f"{spec},skip_rows=false"],
    )
    torch.testing.assert_close(kept, masked, rtol=1e-3, atol=1e-4)


def test_checkpointing_changes_no_sharded_weight(ranks):
    case = "bert", "layerdrop:p=0.5+moredrop"
    plain, recomputed = (ranks[0][name, *case]["weights"] for name in ("fsdp", "fsdp+checkpoints"))
    torch.testing.assert_close(recomputed, plain, rtol=1e-3, atol=1e-4)


def test_ranks_that_are_seeded_alike_draw_different_masks(ranks):
    first, second = (rank["ddp", "bert", "layerdrop:p=0.5+moredrop"] for rank in ranks)
    assert first["losses"][0] != second["losses"][0]
