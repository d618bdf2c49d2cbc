"""Training steps that are eager, compiled as one graph, and captured in a CUDA graph."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import nn

import torchdrop as td
from benchmarks import measure
from benchmarks.workloads import WORKLOADS, Batch

SUITES = {
    "compiled": {"minilm": ["unidrop", "moredropl", "moredrop"]},
    "papers": {
        "bert-32": ["unidrop", "moredropl", "moredrop"],
        "iwslt": ["unidrop"],
        "vit-base": ["moredropl"],
        "cifar": ["moredropl"],
    },
}
"""Each suite's workloads, and the methods that are set beside the untouched model."""
_UNTOUCHED, _WARM_UP = "untouched", 3


class Deadline:
    """Lets compiling begin only while even the longest so far would end in time."""

    def __init__(self, end: float) -> None:
        self._end, self._longest = end, 60.0

    def run(self, prepare: Callable[[], measure.Step]) -> measure.Step | None:
        start = time.monotonic()
        if start + 1.5 * self._longest > self._end:
            return None
        step = prepare()
        self._longest = max(self._longest, time.monotonic() - start)
        return step


def _warmed_up(step: measure.Step) -> measure.Step:
    for _ in range(_WARM_UP):
        step()
    return step


def _captured(step: measure.Step) -> measure.Step:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        _warmed_up(step)
    with torch.cuda.graph(graph, stream=stream):
        step()
    torch.cuda.synchronize()
    return graph.replay


class _Steps:
    """One workload's steps. They share its weights and its optimiser."""

    def __init__(self, model: nn.Module, batch: Batch, precision: str, device: torch.device):
        self._model, self._precision, self._device = model.to(device).train(), precision, device
        self._batch = {name: value.to(device) for name, value in batch.items()}
        flags = {"fused": True, "capturable": device.type == "cuda"}
        self._optimiser = torch.optim.AdamW(model.parameters(), lr=1e-7, **flags)

    def make(self, spec: str, mode: str) -> measure.Step:
        model = measure.sharing_weights(self._model)
        if spec != _UNTOUCHED:
            td.apply(model, spec)
        forward = torch.compile(model, fullgraph=True) if mode == "compiled" else model
        step = partial(self._step, forward)
        return _captured(step) if mode == "captured" else _warmed_up(step)

    def _step(self, forward: nn.Module) -> None:
        is_half = self._precision == "bf16"
        with torch.autocast(self._device.type, torch.bfloat16, is_half, cache_enabled=False):
            loss = forward(**self._batch).loss
        loss.backward()
        self._optimiser.step()
        self._optimiser.zero_grad()


def table(
    name: str,
    specs: list[str],
    precision: str,
    rounds: int,
    size: int | None,
    device: torch.device,
    deadline: Deadline,
) -> Iterator[str]:
    torch.manual_seed(0)
    torch.compiler.reset()
    workload = WORKLOADS[name]
    size = size or workload.batch_size
    maker = _Steps(workload.model(), workload.batch(size), precision, device)
    modes = ["eager", "compiled", "captured"][: 2 + (device.type == "cuda")]
    steps, failures = {}, []
    for mode in modes:
        for spec in (_UNTOUCHED, *specs):
            make = partial(maker.make, spec, mode)
            try:
                step = deadline.run(make) if mode == "compiled" else make()
            except RuntimeError as error:
                step = None
                failures.append(f"FAILED: {spec}, {mode}: {str(error).splitlines()[0]}")
            if step is not None:
                steps[f"{spec} {mode}"] = step
    times = measure.interleaved(steps, rounds, device, {f"{spec} eager": 3 for spec in specs})

    def cell(spec: str, mode: str) -> str:
        own, base = times.get(f"{spec} {mode}"), times.get(f"{_UNTOUCHED} {mode}")
        if own is None:
            return "left out"
        against = f", {measure.ratio(own, base, mean=True)}" if base and own is not base else ""
        return f"{1000 * statistics.fmean(own):,.1f} ms{against}"

    yield f"### {workload.title.format(size)}, {precision}\n"
    yield "A step's time, and its ratio to the untouched model's in the same column.\n"
    yield f"| Method | {' | '.join(modes)} |\n|---|{'---|' * len(modes)}"
    for spec in (_UNTOUCHED, *specs):
        yield f"| {spec} | {' | '.join(cell(spec, mode) for mode in modes)} |"
    yield from (f"\n{failure}" for failure in failures)
