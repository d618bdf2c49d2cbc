"""Picks the device, the precision, the kernels and the number of threads."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import psutil
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from torchdrop.errors import TorchdropError
from torchdrop.settings import Precision

_SHORT_TOKENS = 128
_KERNEL_CACHES = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY")
"""oneDNN's own and torch's. Each holds 1,024 kernels by default, and is sized at its first use."""


def choose_device() -> str:
    """Return the type of the available accelerator, or ``"cpu"``."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return accelerator.type if accelerator else "cpu"


def choose_precision(wanted: Precision, device: str) -> Precision:
    """Resolve ``auto``: half precision where the hardware computes in it, as emulation is slow."""
    if wanted == "fp16" and device == "cpu":
        raise TorchdropError("--precision fp16 needs a GPU. On a CPU, use fp32 or bf16.")
    if wanted != "auto":
        return wanted
    if device == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    # An older torch has no public way to ask the CPU, and gets fp32.
    if device == "cpu" and hasattr(torch.cpu, "get_capabilities"):
        has = torch.cpu.get_capabilities()
        return "bf16" if has.get("amx_bf16") or has.get("avx512_bf16") else "fp32"
    return "fp32"


@contextmanager
def kernels_for(precision: Precision, has_many_shapes: bool) -> Iterator[None]:
    """Keep oneDNN from holding a kernel for each shape of batch.

    These fragment the heap: training on texts grew from 1.3 to 2.9 GB. In fp32 it is turned off,
    since MKL does the matrix products. Otherwise its caches are kept small. Neither costs speed.
    """
    before = torch.backends.mkldnn.enabled
    if has_many_shapes and precision == "fp32" and torch.backends.mkl.is_available():
        torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    limits = {name: "32" for name in _KERNEL_CACHES if has_many_shapes and name not in os.environ}
    os.environ.update(limits)
    try:
        yield
    finally:
        torch.backends.mkldnn.enabled = before
        for name in limits:
            os.environ.pop(name, None)


def attention_for(precision: Precision, ids: Tensor | None) -> AbstractContextManager[Any]:
    """Keep training on short texts from the CPU's fused attention, which is slow there in bf16.

    On a Zen 5, its backward pass took 4 to 7 times the plain one's at 17 to 32 tokens.
    """
    is_short = ids is not None and ids.is_cpu and ids.shape[-1] <= _SHORT_TOKENS
    return sdpa_kernel(SDPBackend.MATH) if precision == "bf16" and is_short else nullcontext()


class _CoreWatch:
    """Counts the cores that this process may use and that other processes leave free."""

    _SHORTEST_SECONDS = 0.2
    """The system counts busy time in hundredths of a second, so less says little."""

    def __init__(self) -> None:
        self._reading, self._taken = self._read(), 0.0
        self.most_threads = self.last_answer = 0

    def _read(self) -> tuple[float, float, int]:
        """Return the time, the seconds that others have spent on our cores, and their number."""
        cores = psutil.cpu_times(percpu=True)
        if hasattr(os, "sched_getaffinity"):  # a container may list only its own, renumbered
            ours = os.sched_getaffinity(0)
            cores = [cores[i] for i in ours] if max(ours) < len(cores) else cores
        busy = sum(core.user + core.system + getattr(core, "nice", 0) for core in cores)
        for worker in psutil.Process().children():  # these are ours too
            with suppress(psutil.Error):
                busy -= sum(worker.cpu_times()[:2])
        return time.monotonic(), busy - time.process_time(), len(cores)

    def free_cores(self) -> int:
        then, before, _ = self._reading
        now, after, cores = reading = self._read()
        if now - then >= self._SHORTEST_SECONDS:
            self._reading, self._taken = reading, (after - before) / (now - then)
        # A process that shares a core with one of our threads gets only half of it.
        return cores - int(self._taken + 0.7)


_watch = _CoreWatch()


def usable_threads() -> int:
    """Return the number of CPU threads that a run should use now.

    It is at most torch's own count and a container's quota. It is lower if other processes have
    kept cores busy since the last call, since threads that share a core wait for each other.
    Setting torch's count to the answer does not lower the later answers.
    """
    import joblib

    if torch.get_num_threads() != _watch.last_answer:
        _watch.most_threads = torch.get_num_threads()
    _watch.last_answer = max(1, min(_watch.most_threads, joblib.cpu_count(), _watch.free_cores()))
    return _watch.last_answer
