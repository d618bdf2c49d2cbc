"""Costs too small to see in a whole step: single drop layers, eval mode, apply and --help."""

from __future__ import annotations

import statistics
import subprocess
import sys
from collections.abc import Iterator
from functools import partial

import torch
import transformers as hf
from torch import nn

import torchdrop as td
from benchmarks import measure, peers
from benchmarks.arms import ours
from benchmarks.measure import sharing_weights
from benchmarks.workloads import WORKLOADS, Batch

_MAPS = (32, 256, 14, 14)
_SITES = 8  # as many as ResNet-18 has blocks


def _layers(rounds: int, device: torch.device) -> Iterator[str]:
    maps = torch.randn(_MAPS, device=device, requires_grad=True)
    grad = torch.randn_like(maps)
    by_channel = {"per-channel timm": peers.timm_drop_block_by_channel}
    cases = {td.DropPath: peers.DROP_PATHS, td.DropBlock: peers.DROP_BLOCKS | by_channel}
    for noise, libraries in cases.items():
        options = {"by_depth": False} if noise is td.DropPath else {}
        models = {
            name: nn.Sequential(*(layer(0.1) for _ in range(_SITES)))
            for name, layer in libraries.items()
        }
        models["ours"] = nn.Sequential(*(nn.Identity() for _ in range(_SITES)))
        td.apply(models["ours"], noise(0.1, target="*", **options))
        steps = {
            name: lambda model=model: torch.autograd.grad(model(maps), maps, grad)
            for name, model in models.items()
        }
        times = measure.interleaved(steps, 4 * rounds, device)
        for name in libraries:
            cost = measure.ratio(times["ours"], times[name])
            yield f"| {_SITES} `{noise.__name__}` sites alone, against {name}'s | {cost} |"


def _eval_mode(rounds: int, device: torch.device) -> str:
    workload = WORKLOADS["minilm"]
    plain = workload.model().to(device).eval()
    batch = {key: value.to(device) for key, value in workload.batch(8).items()}
    applied = sharing_weights(plain)
    td.apply(applied, td.UniDrop(), td.MoReDrop())
    steps = {"plain": partial(plain, **batch), "ours": partial(applied, **batch)}
    with torch.no_grad():
        times = measure.interleaved(steps, 20 * rounds, device)
    cost = measure.ratio(times["ours"], times["plain"])
    return f"| MiniLM-L6 in eval mode, 8 x 64 tokens, against the untouched model | {cost} |"


def _logit_memory(device: torch.device) -> Iterator[str]:
    """A language model so narrow that the logits are nearly all of its memory."""
    config = hf.GPT2Config(
        vocab_size=50_000, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model = hf.GPT2LMHeadModel(config).to(device).train()
    ids = torch.randint(config.vocab_size, (2, 256), device=device)
    setups = {
        "A plain step": peers.plain,
        "`RDrop()`": ours(td.RDrop()),
        "peer: R-Drop": peers.rdrop,
    }
    for name, setup in setups.items():
        step = partial(_backward, setup(sharing_weights(model)), {"input_ids": ids, "labels": ids})
        sizes = measure.peak_bytes(step, [], device) / (ids.numel() * config.vocab_size * 4)
        yield f"| {name} on a language model: peak memory, in sizes of the logits | {sizes:.1f} |"


def _backward(loss_of: peers.Loss, batch: Batch) -> None:
    loss_of(batch).backward()


def table(rounds: int, device: torch.device) -> Iterator[str]:
    yield "### Overheads\n\n| What | Figure |\n|---|---|"
    methods = (td.UniDrop(), td.MoReDrop())
    first = measure.seconds(partial(td.apply, WORKLOADS["bert"].model(), *methods), device)
    yield f"| The first `td.apply` of UniDrop and MoReDrop, on BERT-base | {first:.3f} s |"
    command = [sys.executable, "-m", "torchdrop", "--help"]
    run = partial(subprocess.run, command, check=True, capture_output=True)
    helps = [measure.seconds(run, device) for _ in range(rounds)]
    yield f"| `torchdrop --help` | {statistics.median(helps):.2f} s |"
    yield from _logit_memory(device)
    yield _eval_mode(rounds, device)
    yield from _layers(rounds, device)
