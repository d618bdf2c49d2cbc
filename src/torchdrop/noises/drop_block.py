"""DropBlock (Ghiasi et al., 2018)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchdrop.extend import (
    ModelView,
    Noise,
    OutputSite,
    Part,
    Rate,
    Site,
    TorchdropError,
    is_recorded,
    masks,
    validate,
)

_NEWTON_STEPS = 5


def _block_rate(p: Any, height: int, width: int, side: int, places: Any) -> Any:
    """The probability of a block at each place that drops a share ``p`` of the map in all.

    The paper's estimate ignores overlap. A cell that ``n`` blocks could cover is kept with
    probability ``(1 - rate)**n``, and Newton's method solves for the mean of that over the map.

    Args:
        places: 0, 1, 2 and so on, as an array, or as a tensor if ``p`` is one.
    """
    down, across = (
        ((size + 1 - abs(2 * places[:size] - size + 1)) / 2).clip(max=min(side, size - side + 1))
        for size in (height, width)
    )
    blocks, free = down[:, None] * across, 1.0
    for _ in range(_NEWTON_STEPS):  # on the logarithms of both sides
        kept = free**blocks
        free = free * ((1 - p) / kept.mean()) ** (kept.sum() / (kept * blocks).sum())
    return 1 - free


@lru_cache(maxsize=256)
def _fixed_block_rate(p: float, height: int, width: int, side: int) -> float:
    return float(_block_rate(p, height, width, side, np.arange(max(height, width))))


def _reach(size: int, side: int, like: Tensor) -> Tensor:
    """``[size, places]``: 1 where the block at a place covers a cell, along one axis."""
    return like.new_ones(size, size - side + 1).tril().triu(1 - side)


def _zero_blocks(maps: Tensor, corners: np.ndarray, side: int) -> None:
    """Zero squares in contiguous maps, given the flat positions of their first cells."""
    width = maps.shape[-1]
    places = maps.numel() - (side - 1) * (width + 1)
    squares = maps.as_strided((places, side, side), (1, width, 1))
    squares.index_fill_(0, torch.from_numpy(corners), 0)


class _ScaleAndZero(torch.autograd.Function):
    """``x * scale``, less some blocks. It needs no mask, forward or backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, corners: np.ndarray, side: int, scale: float) -> Tensor:
        ctx.arguments = (corners, side, scale)
        out = (x * scale).contiguous()
        _zero_blocks(out, corners, side)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _ScaleAndZero.apply(grad, *ctx.arguments), None, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor:
        return _ScaleAndZero.apply(tangent, *ctx.arguments)


def _keep_mask(shape: Sequence[int], corners: np.ndarray, side: int) -> Tensor:
    keep = torch.from_numpy(np.ones(shape, np.uint8))
    _zero_blocks(keep, corners, side)
    return keep


def _drop_few(x: Tensor, places: np.ndarray, side: int) -> Tensor:
    """On a CPU, writing the few blocks is quicker than a draw for every place."""
    height, width = x.shape[-2:]
    across = width - side + 1
    channel, place = np.divmod(np.sort(places), (height - side + 1) * across)
    within = place + place // across * (side - 1)
    # Only blocks that share a channel can overlap, so only those are drawn to count their cells.
    follows = np.diff(channel, prepend=-1) == 0
    shares = follows | np.roll(follows, -1)
    slots = np.cumsum(~follows[shares])
    shape = (int(slots.max(initial=0)) + 1, height, width)
    drawn = _keep_mask(shape, slots * height * width + within[shares], side).numpy()
    dropped = drawn.size - np.count_nonzero(drawn) + np.count_nonzero(~shares) * side**2
    scale = x.numel() / max(x.numel() - int(dropped), 1)
    corners = channel * height * width + within
    if x.is_contiguous():
        return _ScaleAndZero.apply(x, corners, side, scale)
    return masks.masked(x, _keep_mask(x.shape, corners, side), scale)


def drop_block(x: Tensor, p: float, block_size: int) -> Tensor:
    """Zero square blocks in each channel of ``[..., height, width]``, and scale by all/kept."""
    height, width = x.shape[-2:]
    side = min(block_size, height, width)
    places = (*x.shape[:-2], height - side + 1, width - side + 1)
    if is_recorded():
        steps = torch.arange(max(height, width), device=x.device, dtype=torch.float32)
        rate = _block_rate(p, height, width, side, steps)
    else:
        rate = _fixed_block_rate(p, height, width, side)
    if masks.has_fast_path(x):
        return _drop_few(x, masks.hits(math.prod(places), rate), side)
    blocks = masks.bernoulli(places, rate, x.device).float()
    # Two small products spread each block over its cells, far faster than a max-pool.
    with torch.autocast(x.device.type, enabled=False):
        hits = _reach(height, side, blocks) @ (blocks @ _reach(width, side, blocks).T)
    kept = hits.eq_(0)
    return x * kept.mul_(kept.numel() / kept.sum().clamp(min=1)).to(x.dtype)


@dataclass(frozen=True)
class DropBlock(Noise):
    """Drop square regions of feature maps, by default in the last two stages.

    >>> handle = td.apply(model, td.DropBlock(0.1, block_size=5))

    ``p`` is the share that is really dropped. A block shrinks to fit a small map.
    """

    p: Rate = 0.1
    _: KW_ONLY
    block_size: int = 7

    looks_for = "convolutional feature map"

    def __post_init__(self) -> None:
        super().__post_init__()
        validate.count("DropBlock", "block_size", self.block_size, 1)

    def drop(self, x: Tensor, rate: float) -> Tensor:
        if x.ndim != 4:
            raise TorchdropError(
                "DropBlock needs feature maps of shape [batch, channels, height, width], but got "
                f"{tuple(x.shape)}. Point target= at a 2D convolution or its norm."
            )
        return drop_block(x, rate, self.block_size)

    def find_sites(self, model: ModelView) -> list[Site]:
        maps = model.feature_maps((nn.Conv2d,), everywhere=self.target is not None)
        return [site for part in maps for site in self.sites_at(model, part)]

    def sites_at(self, model: ModelView, part: Part) -> list[Site]:
        return [OutputSite("blocks", part, self.p, self.drop)]
