"""Scales images of more than 8 bits, as from microscopes and scanners, to the 8 that models read.

All images get one scale. Stretching each to its own range would hide how bright it is.
"""

from __future__ import annotations

from collections.abc import Sequence
from statistics import median_high
from typing import NamedTuple

from PIL import Image

_DARKEST_SET = 1 / 8
"""A set whose median image peaks below this share of white is taken to have another scale."""


class Levels(NamedTuple):
    """An image's lowest and highest value, and the value of white that is usual for such a one."""

    lowest: float
    highest: float
    white: int


def is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def levels_of(image: Image.Image) -> Levels:
    import numpy as np

    pixels = np.nan_to_num(np.asarray(image), posinf=0, neginf=0)
    lowest, highest = float(pixels.min()), float(pixels.max())
    if image.mode == "F":
        return Levels(lowest, highest, 1 if highest <= 1 else 255)
    return Levels(lowest, highest, 255 if image.mode == "I" and highest < 256 else 65535)


def to_eight_bits(image: Image.Image, white: float | None) -> Image.Image:
    """Values below 0 and NaN become black, and those above ``white`` become white."""
    import numpy as np

    pixels = np.nan_to_num(np.asarray(image, np.float64)) / (white or levels_of(image).white)
    return Image.fromarray((256 * pixels.clip(0, 1)).clip(max=255).astype(np.uint8))


def scale_problem(images: Sequence[Levels], white: float | None = None) -> str | None:
    """Say why these images do not suit a value of white, which is by default the usual one."""
    lit = [levels for levels in images if levels.lowest or levels.highest]
    if not lit:
        return None
    lowest, highest = min(one.lowest for one in lit), max(one.highest for one in lit)
    whites = {white or one.white for one in lit}
    is_dark = median_high(one.highest for one in lit) <= _DARKEST_SET * min(whites)
    if len(whites) == 1 and (white or lowest >= 0) and highest <= min(whites) and not is_dark:
        return None
    return (
        f"{len(images):,} image(s) have more than 8 bits, with values from {lowest:g} to "
        f"{highest:g}, so it is not clear which value is white"
    )
