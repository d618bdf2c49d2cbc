"""Limits how far a compressed file may expand, so that a small one cannot exhaust memory."""

from __future__ import annotations

from pathlib import Path

from torchdrop.errors import TorchdropError

ALWAYS_UNPACKED = 100_000_000
"""Bytes."""
MAX_EXPANSION = 100
"""Text shrinks to between a third and a tenth, and a workbook's XML to about a twentieth."""


def most_unpacked(size: int) -> int:
    """Return the most bytes that a file of this size may unpack to."""
    return max(ALWAYS_UNPACKED, MAX_EXPANSION * size)


def too_packed(path: Path, most: int, advice: str) -> TorchdropError:
    return TorchdropError(
        f"{path} unpacks to more than {most:,} bytes, which is over the limit of "
        f"{MAX_EXPANSION} times its size. {advice}"
    )
