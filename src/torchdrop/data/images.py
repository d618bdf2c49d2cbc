"""Opens and checks images. They stay on disk, and are decoded when a batch needs them."""

from __future__ import annotations

import hashlib
import io
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, ImageOps, UnidentifiedImageError

from torchdrop.data.image_depth import Levels, is_deep, levels_of, to_eight_bits
from torchdrop.errors import TorchdropError

SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".avif", ".tif", ".tiff"}
SUFFIXES |= {".ppm", ".pgm"}
_ALWAYS_EIGHT_BITS = {".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".webp"}
MAX_PIXELS = 150_000_000
"""A larger image is refused, since decoding it could exhaust memory."""
_CHECKED_AT_ONCE = 1024
_THUMBNAIL = 12


@dataclass(frozen=True, slots=True)
class Stored:
    """The bytes of an image that is stored inside another file, usually as a memory-mapped view."""

    data: Any


ImageSource = Stored | Path


class Fingerprint(NamedTuple):
    """What tells an image from others, without decoding it again."""

    digest: bytes
    """A hash of its file."""
    thumbnail: bytes
    """Its mean red, green and blue, and then a small square of its greys."""


class UnreadableImageError(TorchdropError):
    """An image is missing or damaged. ``summary`` is its name and the cause, for a note."""

    def __init__(self, name: object, cause: object) -> None:
        super().__init__(f"{name}: the image cannot be read ({cause}). Replace it or remove it.")
        self.summary = f"{name} ({cause})"


def is_image_file(file: Path) -> bool:
    """Return whether the file has the ending of an image format."""
    return file.suffix.lower() in SUFFIXES


def image_size(source: ImageSource, where: str) -> tuple[int, int]:
    """Return the width and height from the image's header. Raises as `load_image` does."""
    with _opened(source, where) as image:
        return image.size


def load_image(source: ImageSource, where: str, white: float | None = None) -> Image.Image:
    """Return the image upright and in RGB, with white behind whatever is transparent.

    ``where`` names an image without a file of its own in error messages. ``white`` is the
    value of a white pixel, if the image has more than 8 bits.

    Raises:
        UnreadableImageError: If the image is missing or damaged.
        TorchdropError: If it has more than `MAX_PIXELS` pixels.
    """
    with _opened(source, where) as image:
        return _as_shown(image, white)


def _as_shown(image: Image.Image, white: float | None) -> Image.Image:
    upright = ImageOps.exif_transpose(image)
    if is_deep(upright):  # a plain conversion clips at 255
        upright = to_eight_bits(upright, white)
    elif upright.has_transparency_data:
        behind = Image.new("RGBA", upright.size, "white")
        upright = Image.alpha_composite(behind, upright.convert("RGBA"))
    return upright.convert("RGB")


def deep_levels(sources: Iterable[ImageSource]) -> list[Levels]:
    """Return the range of values of each readable image that has more than 8 bits."""
    found = []
    for source in sources:
        if isinstance(source, Stored) or source.suffix.lower() not in _ALWAYS_EIGHT_BITS:
            with _opened(source, "An image") as image:
                if is_deep(image):
                    found.append(levels_of(image))
    return found


def check_images(
    sources: Sequence[ImageSource], where: Callable[[int], str]
) -> Iterator[Fingerprint | UnreadableImageError]:
    """Decode every image before training. Yield each one's fingerprint, or else its error."""

    def check(row: int) -> Fingerprint | UnreadableImageError:
        source = sources[row]
        try:
            with _opened(source, where(row)) as image:
                image.draft(None, (96, 96))  # a large JPEG then decodes at an eighth of its size
                small = _as_shown(image, None).resize((_THUMBNAIL,) * 2, Image.Resampling.BILINEAR)
                content = source.read_bytes() if isinstance(source, Path) else source.data
        except UnreadableImageError as error:
            return error
        thumbnail = small.reduce(_THUMBNAIL).tobytes() + small.convert("L").tobytes()
        return Fingerprint(hashlib.blake2b(content, digest_size=12).digest(), thumbnail)

    with warnings.catch_warnings(), ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)
        for start in range(0, len(sources), _CHECKED_AT_ONCE):
            yield from pool.map(check, range(len(sources))[start : start + _CHECKED_AT_ONCE])


@contextmanager
def _opened(source: ImageSource, where: str) -> Iterator[Image.Image]:
    name = source if isinstance(source, Path) else where
    try:
        with Image.open(source if isinstance(source, Path) else io.BytesIO(source.data)) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise TorchdropError(
            f"{name}: the image is over the limit of {MAX_PIXELS:,} pixels. Scale it down."
        ) from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        cause = getattr(error, "strerror", None) or error
        unknown = isinstance(error, UnidentifiedImageError)
        raise UnreadableImageError(name, "its format is unknown" if unknown else cause) from None
