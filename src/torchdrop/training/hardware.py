"""Picks the device, the precision and the kernels."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from torchdrop.errors import TorchdropError
from torchdrop.settings import Precision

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
