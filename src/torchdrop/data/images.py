"""Decodes one image, when a batch needs it."""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import Image, ImageOps, UnidentifiedImageError

from torchdrop.errors import TorchdropError


def image_size(source: bytes | Path, where: str) -> tuple[int, int]:
    """Read only the header, which is enough to refuse a file that is no image."""
    with _opened(source, where) as image:
        return image.size


def load_image(source: bytes | Path, where: str) -> Image.Image:
    """Return the image upright and in RGB."""
    with _opened(source, where) as image:
        upright = ImageOps.exif_transpose(image)
        if upright.mode.startswith("I;16"):  # a plain conversion clips 16 bits to white
            upright = upright.point(lambda value: value / 256)
        return upright.convert("RGB")


@contextmanager
def _opened(source: bytes | Path, where: str) -> Iterator[Image.Image]:
    try:
        with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        cause = "its format is unknown" if isinstance(error, UnidentifiedImageError) else error
        name = source if isinstance(source, Path) else where
        raise TorchdropError(
            f"{name}: the image cannot be read ({cause}). Replace it or remove it."
        ) from None
