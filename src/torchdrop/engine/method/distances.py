"""Distances between the rows of two tensors of logits, in chunks where those are large.

Autograd would keep several tensors of the logits' size for one divergence. Here backward keeps the
logits alone, and computes each chunk's gradient from its formula.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from torchdrop.engine.patching import masks

HALF_PRECISION = (torch.float16, torch.bfloat16)
# Stands in for an infinite logit: beyond any real one, and its square is finite in float32.
_FAR = 1e5
# Elements in a chunk. A CPU's should fit its cache, and an accelerator's should keep it busy.
_CPU_CHUNK, _ACCELERATOR_CHUNK = 1 << 17, 1 << 24


def to_float32(x: Tensor) -> Tensor:
    """Half precision as float32, and anything else as it is."""
    return x.float() if x.dtype in HALF_PRECISION else x


def finite(logits: Tensor, mask: Tensor | None) -> Tensor:
    """The logits in full precision and without infinities, and 0 where ``mask`` is false."""
    logits = to_float32(logits).nan_to_num(nan=torch.nan, posinf=_FAR, neginf=-_FAR)
    return logits if mask is None else logits.where(mask, 0)


class Distance(NamedTuple):
    """A distance over the last axis, and its gradients by both arguments."""

    value: Callable[[Tensor, Tensor], Tensor]
    gradients: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def _probabilities(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """``p``, ``q`` and ``log(p / q)``."""
    first, second = first.log_softmax(-1), second.log_softmax(-1)
    return first.exp(), second.exp(), first - second


def _centred(p: Tensor, ratio: Tensor) -> Tensor:
    weighted = p * ratio
    return weighted.addcmul(p, weighted.sum(-1, keepdim=True), value=-1)


def _kl(first: Tensor, second: Tensor) -> Tensor:
    first, second = first.log_softmax(-1), second.log_softmax(-1)
    return (first.exp() * (first - second)).sum(-1)


def _kl_gradients(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    p, q, ratio = _probabilities(first, second)
    return _centred(p, ratio), q - p


def _both_kls(first: Tensor, second: Tensor) -> Tensor:
    p, q, ratio = _probabilities(first, second)
    return ((p - q) * ratio).sum(-1)


def _both_kls_gradients(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    p, q, ratio = _probabilities(first, second)
    difference = p - q
    return _centred(p, ratio).add_(difference), _centred(q, ratio).add_(difference).neg_()


def _squared_error_gradients(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    slope = (first - second) * (2 / first.shape[-1])
    return slope, -slope


KL = Distance(_kl, _kl_gradients)
BOTH_KLS = Distance(_both_kls, _both_kls_gradients)
SQUARED_ERROR = Distance(lambda a, b: (a - b).square().mean(-1), _squared_error_gradients)


def _rows_in_a_chunk(x: Tensor) -> int:
    return max(8, (_CPU_CHUNK if x.is_cpu else _ACCELERATOR_CHUNK) // x.shape[-1])


def _chunks(first: Tensor, second: Tensor, mask: Tensor | None) -> Iterator[tuple[Any, ...]]:
    """Yield each chunk's rows and both its tensors. A CPU leaves the unlabelled rows out."""
    size = _rows_in_a_chunk(first)
    picks = mask is not None and mask.is_cpu  # elsewhere, finding them would wait for the device
    slices = (slice(start, start + size) for start in range(0, len(first), size))
    for rows in mask.nonzero().flatten().split(size) if picks else slices:  # type: ignore[union-attr]
        labelled = None if picks or mask is None else mask[rows, None]
        yield rows, finite(first[rows], labelled), finite(second[rows], labelled)


class _InChunks(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, distance: Distance, first: Tensor, second: Tensor, mask: Tensor | None
    ) -> Tensor:
        ctx.distance = distance
        ctx.save_for_backward(first, second, mask)
        sums = [distance.value(a, b).sum() for _, a, b in _chunks(first, second, mask)]
        return torch.stack(sums).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        first, second, mask = ctx.saved_tensors
        needed = zip((first, second), ctx.needs_input_grad[1:], strict=False)
        results = [torch.zeros_like(x) if is_needed else None for x, is_needed in needed]
        for rows, a, b in _chunks(first, second, mask):
            for result, slope in zip(results, ctx.distance.gradients(a, b), strict=True):
                if result is not None:
                    result[rows] = (slope * grad).to(result.dtype)
        return None, *results, None


def total(distance: Distance, first: Tensor, second: Tensor, mask: Tensor | None) -> Tensor:
    """The sum of a distance over the rows where ``mask``, which lacks the last axis, is true."""
    is_plain = all(
        masks.is_plain(x) and forward_ad.unpack_dual(x).tangent is None for x in (first, second)
    )
    if is_plain and first.shape[:-1].numel() > _rows_in_a_chunk(first):
        mask = None if mask is None else mask.flatten()
        return _InChunks.apply(distance, first.flatten(0, -2), second.flatten(0, -2), mask)
    mask = None if mask is None else mask.unsqueeze(-1)
    return distance.value(finite(first, mask), finite(second, mask)).sum()
