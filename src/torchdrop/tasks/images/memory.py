"""Keeps images in memory, so that a small data set is decoded and resized once."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchdrop.data.images import ImageSource

MOST_BYTES = 300_000_000
"""About 2,000 images of 224 pixels, or 50,000 of 32."""


class PackedPixels(NamedTuple):
    """A processed image, in a quarter of the memory: each pixel is a byte that names its value."""

    codes: Tensor
    values: Tensor
    """For each channel, the value of each code."""

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.values.nbytes

    def unpack(self) -> Tensor:
        return self.values.gather(1, self.codes.flatten(1).long()).view(self.codes.shape)


def pack(pixels: Tensor) -> PackedPixels | Tensor:
    """Pack an image without loss, or else return a copy of it.

    Most processors resize in 8 bits and then scale each channel, which leaves it 256 values.
    """
    flat = pixels.flatten(1)
    low, high = flat.amin(1, keepdim=True), flat.amax(1, keepdim=True)
    codes = ((flat - low) * (255 / (high - low))).nan_to_num().round().clamp(0, 255)
    values = flat.new_zeros(len(flat), 256).scatter_(1, codes.long(), flat)
    packed = PackedPixels(codes.byte().view(pixels.shape), values)
    return packed if torch.equal(packed.unpack(), pixels) else pixels.clone()


class ImageMemory:
    """Holds one or more forms of each image, until they fill ``room`` bytes."""

    def __init__(self, room: int) -> None:
        self.room = room
        # An image inside another file has no name, so the source object itself tells it apart.
        self._kept: dict[tuple[int, str], tuple[ImageSource, Any]] = {}

    def get(self, source: ImageSource, form: str) -> Any:
        """Return what was kept, or None."""
        owner, kept = self._kept.get((id(source), form), (None, None))
        return kept if owner is source else None

    def keep(self, source: ImageSource, form: str, image: Any) -> None:
        """Keep something that has ``nbytes``, unless it overfills the room, which is then full."""
        self.room -= image.nbytes
        if self.room >= 0:
            self._kept[id(source), form] = source, image
