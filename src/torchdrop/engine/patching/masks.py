"""Random masks. Dropout draws fast masks on the CPU, and uses torch's kernel elsewhere."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import has_torch_function_unary

from torchdrop.engine.recording import is_recorded, refuse_recording
from torchdrop.engine.torch_internals import in_function_transform

__all__ = [
    "bernoulli",
    "draw_seed",
    "drop_slices",
    "dropout",
    "has_fast_path",
    "hits",
    "is_plain",
    "is_zero",
    "masked",
]

# Below this many elements, seeding a generator costs more than it saves.
_SMALL = 8192


def draw_seed() -> int:
    """A seed from torch's CPU generator, which checkpointing and resuming both restore."""
    refuse_recording("A seed is drawn in Python, as WorstCaseDrop's are. Use RDrop.")
    return int(torch.randint(1 << 62, (), device="cpu"))


def _generator() -> np.random.Generator:
    return np.random.Generator(np.random.SFC64(draw_seed()))


def hits(count: int, p: float, generator: np.random.Generator | None = None) -> np.ndarray:
    """Indices below ``count``, each among them with probability ``p``. Quick where that is small.

    A Poisson number of uniform draws hits each index independently. Some may come twice.
    """
    generator = generator or _generator()
    return generator.integers(count, size=generator.poisson(-count * math.log1p(-p)))


def keep_mask(shape: Sequence[int], p: float) -> Tensor:
    """A byte mask whose elements are each 0 with probability ``p``, independently.

    One random byte an element gives ``p`` rounded down to a multiple of 1/256, and a few hits
    make up the rest exactly.
    """
    count, coarse = math.prod(shape), int(p * 256)
    if count < _SMALL:
        return (torch.rand(shape, device="cpu", dtype=torch.float32) >= p).view(torch.uint8)
    generator = _generator()
    keep = generator.bit_generator.random_raw((count + 7) // 8).view(np.uint8)[:count]
    np.greater_equal(keep, np.uint8(coarse), out=keep.view(np.bool_))
    keep[hits(count, 1 - (1 - p) / (1 - coarse / 256), generator)] = 0
    return torch.from_numpy(keep).view(*shape)


class _Mask(torch.autograd.Function):
    """``x * keep * scale``, saving one byte an element where torch's CPU dropout saves four."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, keep: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(keep)
        ctx.save_for_forward(keep)
        ctx.scale = scale
        out = torch.empty_like(x).copy_(keep)  # in the memory layout of x, as torch's dropout is
        return torch.addcmul(x.new_zeros(()), out, x, value=scale, out=out)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Mask.apply(grad, *ctx.saved_tensors, ctx.scale), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor:
        return _Mask.apply(tangent, *ctx.saved_tensors, ctx.scale)


def masked(x: Tensor, keep: Tensor, scale: float) -> Tensor:
    """``x * keep * scale``, for a byte mask of ``x``'s shape."""
    return _Mask.apply(x, keep, scale)


def has_fast_path(x: Tensor) -> bool:
    """Whether ``x`` is a plain CPU tensor, which ``hits`` and ``masked`` need."""
    return x.is_cpu and is_plain(x)


def is_plain(x: Tensor) -> bool:
    """Whether ``x`` is an ordinary tensor with elements, in a step that is not recorded."""
    return (
        not is_recorded()
        and type(x) in (Tensor, nn.Parameter)
        and not x.is_nested
        and x.ndim > 0
        and x.numel() > 0
        and not in_function_transform()
    )


def is_zero(p: float | Tensor) -> bool:
    """Whether a rate is known to be 0. In a recorded step, a scheduled rate is a tensor."""
    return not isinstance(p, Tensor) and p == 0


def is_changing(p: float | Tensor) -> bool:
    """Whether one graph must serve all values of this rate, which torch's dropout cannot."""
    if isinstance(p, Tensor):
        return True
    if not torch.compiler.is_compiling():
        return False
    from torch.fx.experimental.symbolic_shapes import has_static_value  # it loads sympy

    return not has_static_value(p)


def dropout(x: Tensor, p: float) -> Tensor:
    """Zero each element with probability ``p``, and scale the rest by ``1 / (1 - p)``."""
    is_compiling = torch.compiler.is_compiling()
    if (is_compiling or type(p) is not float) and is_changing(p):
        return x * ~bernoulli(x.shape, p, x.device) / (1 - p)
    if p == 0:
        return x
    if p < 1 and has_fast_path(x):
        return masked(x, keep_mask(x.shape, p), 1 / (1 - p))
    if not (is_compiling or has_torch_function_unary(x)):
        return torch.dropout(x, p, True)
    # An interception would take the usual function for a call by the model itself.
    output = torch.ops.aten.dropout.default(x, p, True)
    # The compiler takes the gradient for contiguous, and the CPU's kernel does not make it so.
    return (
        output.flatten().view_as(x) if is_compiling and x.is_cpu and x.is_contiguous() else output
    )


def bernoulli(shape: Sequence[int], p: float, device: torch.device) -> Tensor:
    """Booleans, each true with probability ``p``."""
    return torch.rand(tuple(shape), device=device, dtype=torch.float32) < p


def drop_slices(x: Tensor, p: float, shape: Sequence[int]) -> Tensor:
    """Dropout with one draw for each element of ``shape``, which broadcasts to ``x``."""
    return x * (bernoulli(shape, 1 - p, x.device).to(x.dtype) / (1 - p))
