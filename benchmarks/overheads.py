"""Costs too small to see in a whole step: single drop layers, eval mode, apply and --help."""

from __future__ import annotations

import statistics
import subprocess
import sys
from collections.abc import Iterator
from functools import partial

import torch
from torch import nn

import torchdrop as td
from benchmarks import measure, peers
from benchmarks.steps import sharing_weights
from benchmarks.workloads import WORKLOADS

_MAPS = (32, 256, 14, 14)
_SITES = 8  # as many as ResNet-18 has blocks


def _layers(rounds: int, device: torch.device) -> Iterator[str]:
    maps = torch.randn(_MAPS, device=device, requires_grad=True)
    grad = torch.randn_like(maps)
    cases = {td.DropPath: peers.DROP_PATHS, td.DropBlock: peers.DROP_BLOCKS}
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


def table(rounds: int, device: torch.device) -> Iterator[str]:
    yield "### Overheads\n\n| What | Time |\n|---|---|"
    bert = WORKLOADS["bert"].model()
    methods = (td.UniDrop(), td.MoReDrop())
    first = measure.seconds(lambda: td.apply(bert, *methods), device)
    yield f"| The first `td.apply` of UniDrop and MoReDrop, on BERT-base | {first:.3f} s |"
    command = [sys.executable, "-m", "torchdrop", "--help"]
    run = partial(subprocess.run, command, check=True, capture_output=True)
    helps = [measure.seconds(run, device) for _ in range(rounds)]
    yield f"| `torchdrop --help` | {statistics.median(helps):.2f} s |"
    yield _eval_mode(rounds, device)
    yield from _layers(rounds, device)
