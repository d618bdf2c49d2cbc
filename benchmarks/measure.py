"""Time, operations and peak memory."""

from __future__ import annotations

import copy
import random
import statistics
import time
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

Step = Callable[[], object]


def sharing_weights(model: nn.Module) -> nn.Module:
    """A copy with modules of its own and the same parameters, so that all arms fit in memory."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def seconds(step: Step, device: torch.device) -> float:
    wait = torch.get_device_module(device).synchronize
    wait()
    start = time.perf_counter()
    step()
    wait()
    return time.perf_counter() - start


def interleaved(
    steps: dict[str, Step], rounds: int, device: torch.device, repeats: dict[str, int] | None = None
) -> dict[str, list[float]]:
    """Each step's seconds in each round. The order changes, so that drift favours none."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    shuffler = random.Random(0)
    for _ in range(rounds):
        for name in shuffler.sample(list(steps), len(steps)):
            count = (repeats or {}).get(name, 1)
            times[name].append(statistics.fmean(seconds(steps[name], device) for _ in range(count)))
    return times


def ratio(times: list[float], reference: list[float], *, mean: bool = False) -> str:
    """Round by round: the median with its quartiles, or the mean with its standard error."""
    ratios = [ours / theirs for ours, theirs in zip(times, reference, strict=True)]
    if mean:
        error = statistics.stdev(ratios) / len(ratios) ** 0.5
        return f"{statistics.fmean(ratios):.3f} ± {error:.3f}"
    low, middle, high = statistics.quantiles(ratios, n=4, method="inclusive")
    return f"{middle:.3f} ({low:.2f}-{high:.2f})"


class _Counter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        return func(*args, **(kwargs or {}))


def operations(step: Step) -> int:
    """How many operations a step dispatches, views included."""
    with _Counter() as counter:
        step()
    return counter.count


class _LiveTensors(TorchDispatchMode):
    """Follows the bytes of every tensor that an operation takes or gives."""

    def __init__(self, resident: Iterable[Tensor]) -> None:
        super().__init__()
        self.live = self.peak = 0
        self._known: set[int] = set()
        self._add(resident)

    def _add(self, values: Iterable[Any]) -> None:
        for storage in (value.untyped_storage() for value in values if isinstance(value, Tensor)):
            if id(storage) not in self._known:
                self._known.add(id(storage))
                self.live += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage), storage.nbytes())
        self.peak = max(self.peak, self.live)

    def _free(self, key: int, size: int) -> None:
        self._known.discard(key)
        self.live -= size

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._add(tree_leaves((args, result)))
        return result


def peak_bytes(step: Step, resident: Iterable[Tensor], device: torch.device) -> int:
    """The most memory held in tensors during a step, weights and optimiser state included."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        step()
        return torch.cuda.max_memory_allocated(device)
    with _LiveTensors(resident) as tensors:
        step()
    return tensors.peak
