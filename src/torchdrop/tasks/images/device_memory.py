"""Keeps the training images on an accelerator, so that the host only says which ones to take."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from torchdrop.tasks.images.batch_augment import augment_batch

Row = dict[str, Any]
_AT_ONCE = 256
_ROOM_ELSEWHERE = 1 << 30


def room_on(device: torch.device) -> int:
    """Return the bytes that images may take: a fifth of what a GPU has free."""
    return torch.cuda.mem_get_info(device)[0] // 5 if device.type == "cuda" else _ROOM_ELSEWHERE


class DeviceImages:
    """Images at the model's size, as bytes. Most processors only scale each channel after that.

    Args:
        black: A black image as the processor gives it, of the shape (1, 3, height, width).
        white: The same for a white image.
    """

    def __init__(self, black: Tensor, white: Tensor, device: torch.device) -> None:
        self._black, self._level = black[..., :1, :1], (white - black)[..., :1, :1] / 255
        self._on_device = self._black.to(device), self._level.to(device)
        self._bytes = torch.empty(0, *black.shape[1:], dtype=torch.uint8, device=device)
        self._room = room_on(device) // black.numel()
        # An image inside another file has no name, so the source object itself tells it apart.
        self._places: dict[int, tuple[Any, int]] = {}

    def keep(self, rows: Sequence[Row], process: Callable[[list[Row]], Tensor]) -> bool:
        """Add the rows' images. Return False if they do not fit, or cannot be kept as bytes."""
        new = list({id(r["image"]): r for r in rows if id(r["image"]) not in self._places}.values())
        known = len(self._bytes)
        if known + len(new) > self._room:
            return False
        if new:
            grown = self._bytes.new_empty(known + len(new), *self._bytes.shape[1:])
            grown[:known] = self._bytes
            for start in range(0, len(new), _AT_ONCE):
                levels = (process(new[start : start + _AT_ONCE]) - self._black) / self._level
                codes = levels.round().clamp(0, 255)
                if codes.shape[1:] != grown.shape[1:] or not (levels - codes).abs().max() < 0.51:
                    return False
                grown[known + start : known + start + _AT_ONCE] = codes.byte()
            self._bytes = grown
            self._places |= {id(r["image"]): (r["image"], i) for i, r in enumerate(new, known)}
        return True

    def pixels(self, rows: Sequence[Row], augment: Collection[str]) -> Tensor:
        """Return a batch as the model takes it. Rows that have a seed are augmented."""
        places = torch.tensor([self._places[id(row["image"])][1] for row in rows])
        images = self._bytes.index_select(0, places.to(self._bytes.device, non_blocking=True))
        if "seed" in rows[0]:
            images = augment_batch(images, augment, [row["seed"] for row in rows])
        black, level = self._on_device
        return torch.addcmul(black, images.to(level.dtype), level)
