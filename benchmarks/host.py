"""What a step costs the host, which a fast GPU waits for at small batch sizes.

The models have their full depth and almost no width, so arithmetic is free. They run on the CPU,
along the code paths of an accelerator. This is a stand-in, and gives no figure for a GPU.
"""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from contextlib import ExitStack
from unittest.mock import patch

import torch
import transformers as hf
from torch import nn

import torchdrop as td
from benchmarks import measure, peers
from benchmarks.arms import BASELINE, Arm, Setup, ours, theirs
from benchmarks.workloads import Batch

_STEPS_A_ROUND = 10
_DROP_PATH = td.DropPath(0.3, by_depth=False)
ARMS = [
    BASELINE,
    Arm("`Dropout(0.1)`", ours(td.Dropout(0.1))),
    Arm("peer: the rates set by hand", peers.dropout),
    Arm("`UniDrop()`", ours(td.UniDrop())),
    Arm("peer: UniDrop", peers.unidrop),
    Arm("`MoReDropL()`", ours(td.MoReDropL())),
    Arm("`MoReDrop(single_pass=True)`", ours(td.MoReDrop(single_pass=True))),
    Arm("`MoReDrop()`", ours(td.MoReDrop())),
    Arm("peer: MoReDrop", peers.moredrop),
    Arm("`RDrop()`", ours(td.RDrop())),
    Arm("peer: R-Drop", peers.rdrop),
    Arm("`DropPath(0.3, by_depth=False)`", ours(_DROP_PATH)),
    Arm("peer: torchvision DropPath", theirs(_DROP_PATH, peers.DROP_PATHS["torchvision"])),
]
_ACCELERATOR_PATHS = {
    "patching.masks.has_fast_path": lambda _: False,
    "placement.WITHOUT_FUSED_DROPOUT": (),
    "patching.intercept.WITHOUT_FUSED_DROPOUT": (),
}


def _models() -> dict[str, tuple[nn.Module, Batch]]:
    ids = torch.randint(5, 50, (8, 4))
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8}
    each = {"layers": 6, "attention_heads": 2, "ffn_dim": 8}
    stacks = {f"{side}_{k}": v for side in ("encoder", "decoder") for k, v in each.items()}
    tokens = {"vocab_size": 50, "pad_token_id": 0, "decoder_start_token_id": 2}
    marian = hf.MarianConfig(d_model=8, use_cache=False, **tokens, **stacks)
    vit = hf.ViTConfig(image_size=8, patch_size=4, hidden_dropout_prob=0.1, **sizes)
    classes = {"labels": ids[:, 0] % 2}
    return {
        "BERT": (
            hf.BertForSequenceClassification(hf.BertConfig(vocab_size=50, **sizes)),
            {"input_ids": ids, **classes},
        ),
        "Marian": (hf.MarianMTModel(marian), {"input_ids": ids, "labels": ids}),
        "ViT": (
            hf.ViTForImageClassification(vit),
            {"pixel_values": torch.randn(8, 3, 8, 8), **classes},
        ),
    }


def _column(model: nn.Module, batch: Batch, rounds: int) -> list[str]:
    def step_of(setup: Setup) -> measure.Step:
        loss_of = setup(measure.sharing_weights(model))
        return lambda: torch.autograd.grad(loss_of(batch), parameters)

    parameters = [p for p in model.train().parameters() if p.requires_grad]
    steps = {arm.name: step_of(arm.setup) for arm in ARMS}
    cpu = torch.device("cpu")
    measure.interleaved(steps, 3, cpu)
    counts = {
        name: statistics.fmean(measure.operations(step) for _ in range(2 * rounds))
        for name, step in steps.items()
    }
    times = measure.interleaved(steps, _STEPS_A_ROUND * rounds, cpu)
    base = times[BASELINE.name]
    cells = [f"{1000 * statistics.fmean(base):.1f} ms / {counts[BASELINE.name]:,.0f}"]
    for arm in ARMS[1:]:
        share = counts[arm.name] / counts[BASELINE.name]
        cells.append(f"{measure.ratio(times[arm.name], base, mean=True)} / {share:.2f}")
    return cells


def table(rounds: int) -> Iterator[str]:
    torch.manual_seed(0)
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        for name, value in _ACCELERATOR_PATHS.items():
            stack.enter_context(patch(f"torchdrop.engine.{name}", value))
        columns = {name: _column(*pair, rounds) for name, pair in _models().items()}
    yield "### The host's step: a stand-in for a GPU, on the CPU\n"
    yield "Time / dispatched operations of forward and backward, against the untouched model.\n"
    yield f"| Arm | {' | '.join(columns)} |\n|---|{'---|' * len(columns)}"
    for arm, *cells in zip(ARMS, *columns.values(), strict=True):
        yield f"| {arm.name} | {' | '.join(cells)} |"
