"""Whole training steps: forward, backward and optimiser."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from functools import partial

import torch

from benchmarks import measure
from benchmarks.arms import BASELINE, SUITES, Setup
from benchmarks.workloads import WORKLOADS

# Steps in a round for an arm that skips at random, whose mean needs more of them.
_RANDOM_REPEATS = 3


def table(
    name: str, precision: str, rounds: int, size: int | None, device: torch.device
) -> Iterator[str]:
    torch.manual_seed(0)
    model_name, arms = SUITES[name]
    workload = WORKLOADS[model_name]
    size = size or workload.batch_size
    model = workload.model().to(device).train()
    batch = {key: value.to(device) for key, value in workload.batch(size).items()}
    # So slow a rate that every arm sees nearly the same weights.
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-7, fused=True)

    def step_of(setup: Setup) -> measure.Step:
        loss_of = setup(measure.sharing_weights(model))

        def step() -> None:
            with torch.autocast(device.type, torch.bfloat16, enabled=precision == "bf16"):
                loss = loss_of(batch)
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()

        return step

    steps = {arm.name: step_of(arm.setup) for arm in arms}
    steps[BASELINE.name]()
    resident = [*model.parameters(), *(t for s in optimiser.state.values() for t in s.values())]
    peaks = {}
    for arm in arms:
        step = steps[arm.name]
        step()
        if arm.heaviest:
            step = step_of(arm.heaviest)
        peaks[arm.name] = measure.peak_bytes(step, resident, device)
    repeats = {arm.name: _RANDOM_REPEATS for arm in arms if arm.heaviest}
    times = measure.interleaved(steps, rounds, device, repeats)

    base_times, base_peak = times[BASELINE.name], peaks[BASELINE.name]
    yield f"### {workload.title.format(size)}, {precision}\n"
    yield (
        f"The baseline takes {1000 * statistics.median(base_times):,.1f} ms and "
        f"{base_peak >> 20:,} MiB. {rounds} rounds.\n"
    )
    yield "| Arm | Step time | Peak memory | Its peer | Time against it |\n|---|---|---|---|---|"
    for arm in arms[1:]:
        against = partial(measure.ratio, times[arm.name], mean=arm.heaviest is not None)
        cost, versus = against(base_times), against(times[arm.peer]) if arm.peer else ""
        memory = f"{peaks[arm.name] / base_peak:.2f}"
        yield f"| {arm.name} | {cost} | {memory} | {arm.peer or ''} | {versus} |"
