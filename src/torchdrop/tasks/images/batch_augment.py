"""The augmentations of ``augment.py`` for a whole batch, on the device where its bytes are.

The random numbers are drawn on the host, so no step has to read anything back.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms.v2 import functional as tv

_BOX_TRIES = 10
# RandAugment's operations at torchvision's default magnitude, 9 of 30.
_SHEAR, _SHIFT, _TURN, _ENHANCE = 0.09, 0.3 * 150 / 331, math.radians(9), 0.27
_ENHANCERS = (tv.adjust_brightness, tv.adjust_saturation, tv.adjust_contrast, tv.adjust_sharpness)
_UNSIGNED: list[Callable[[Tensor], Tensor]] = [
    partial(tv.posterize, bits=7),
    partial(tv.solarize, threshold=178.5),
    tv.autocontrast,
    tv.equalize,
]
_GEOMETRIC = 6
"""The identity, two shears, two shifts and a rotation."""


class Draws:
    """Uniform numbers for each image, which depend on its seed alone and not on its batch."""

    def __init__(self, seeds: Sequence[int]) -> None:
        self._state = np.array(seeds, np.uint64)[:, None] << np.uint64(32)

    def __call__(self, count: int) -> np.ndarray:
        """Return an array of the shape (count, images), by SplitMix64."""
        x = self._state + np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        self._state = x[:, -1:]
        for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
            x = (x ^ (x >> np.uint64(shift))) * np.uint64(factor)
        return (x >> np.uint64(11)).T / 2**53


def _send(values: np.ndarray, images: Tensor) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(values)).to(images.device, non_blocking=True)


def _warp(images: Tensor, matrices: np.ndarray, mode: str, outside: str) -> Tensor:
    """Resample each image by its 2 x 3 matrix, in coordinates that run from -1 to 1."""
    grid = F.affine_grid(_send(matrices.astype(np.float32), images), list(images.shape), False)
    return F.grid_sample(images.float(), grid, mode, outside, False).round_().byte()


def _resized_crop(images: Tensor, draw: Draws) -> Tensor:
    """A box of 8% to 100% of the area, with sides from 3:4 to 4:3. The first that fits is taken."""
    area, ratio = 0.08 + 0.92 * draw(_BOX_TRIES), (4 / 3) ** (2 * draw(_BOX_TRIES) - 1)
    sides = np.stack([np.sqrt(area * ratio), np.sqrt(area / ratio)])
    first = (sides.max(0) <= 1).argmax(0)
    sides = sides[:, first, np.arange(len(images))].clip(max=1)
    matrices = np.zeros((len(images), 2, 3))
    matrices[:, [0, 1], [0, 1]] = sides.T
    matrices[:, :, 2] = ((1 - sides) * (2 * draw(2) - 1)).T
    return _warp(images, matrices, "bilinear", "border")


def _crop(images: Tensor, draw: Draws) -> Tensor:
    height, width = images.shape[-2:]
    padding = max(1, min(height, width) // 8)
    top, left = _send((draw(2) * (2 * padding + 1)).astype(np.int64), images)[..., None, None, None]
    steps = partial(torch.arange, device=images.device)
    padded = F.pad(images, [padding] * 4)
    rows = padded.take_along_dim(top + steps(height)[:, None], 2)
    return rows.take_along_dim(left + steps(width), 3)


def _flip(images: Tensor, draw: Draws) -> Tensor:
    return torch.where(_send(draw(1)[0] < 0.5, images).view(-1, 1, 1, 1), images.flip(-1), images)


def _random_operation(images: Tensor, draw: Draws) -> Tensor:
    """One of RandAugment's 14 operations for each image. Those that share one take it together."""
    choice, coin = draw(2)
    choice = (choice * (_GEOMETRIC + len(_ENHANCERS) + len(_UNSIGNED))).astype(int)
    sign = np.where(coin < 0.5, -1, 1)
    shear_x, shear_y, shift_x, shift_y, turn = ((choice == i) * sign for i in range(1, _GEOMETRIC))
    cos, sin = np.cos(turn * _TURN), np.sin(turn * _TURN)
    # As in torchvision, a shear keeps the top left corner in place.
    across = [cos, shear_x * _SHEAR - sin, shear_x * _SHEAR + 2 * shift_x * _SHIFT]
    down = [shear_y * _SHEAR + sin, cos, shear_y * _SHEAR + 2 * shift_y * _SHIFT]
    images = _warp(images, np.array([across, down]).transpose(2, 0, 1), "nearest", "zeros")
    groups = [
        (choice == i, change) for i, change in enumerate(_UNSIGNED, _GEOMETRIC + len(_ENHANCERS))
    ]
    for i, enhance in enumerate(_ENHANCERS, _GEOMETRIC):
        for way in (-1, 1):
            change = partial(_enhanced, enhance, 1 + way * _ENHANCE)
            groups.append(((choice == i) & (sign == way), change))
    for chosen, operation in groups:
        if chosen.any():
            rows = _send(np.flatnonzero(chosen), images)
            images.index_copy_(0, rows, operation(images.index_select(0, rows)))
    return images


def _enhanced(enhance: Callable[[Tensor, float], Tensor], factor: float, images: Tensor) -> Tensor:
    return enhance(images, factor)


_STEPS = (
    ("resized-crop", _resized_crop),
    ("crop", _crop),
    ("flip", _flip),
    ("randaugment", _random_operation),
    ("randaugment", _random_operation),
)


def augment_batch(images: Tensor, names: Collection[str], seeds: Sequence[int]) -> Tensor:
    """Apply the named changes to bytes of the shape (images, 3, height, width)."""
    draw = Draws(seeds)
    for name, step in _STEPS:
        if name in names:
            images = step(images, draw)
    return images
