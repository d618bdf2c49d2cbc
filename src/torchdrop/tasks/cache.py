"""Keeps frozen features and fitted heads, for a process that sets up one model many times."""

from __future__ import annotations

import hashlib
from collections import OrderedDict
from typing import Any

from torch import Tensor

_MOST_BYTES = 2**28
_BYTES_AN_ENTRY = 400
_entries: OrderedDict[bytes, tuple[Any, int]] = OrderedDict()
_bytes = 0


def digest(*parts: Any) -> bytes:
    """Return a key for some CPU tensors, and for other values that ``repr`` shows in full."""
    hashed = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor):
            hashed.update(part.contiguous().numpy().data)
            part = (part.shape, part.dtype)
        hashed.update(f"{part!r},".encode())
    return hashed.digest()


def get(key: bytes) -> Any:
    """Return the value that is kept under ``key``, or None. The caller must not change it."""
    if key not in _entries:
        return None
    _entries.move_to_end(key)
    return _entries[key][0]


def put(key: bytes, value: Any, size: int) -> None:
    """Keep a value of ``size`` bytes, and forget those that were used longest ago."""
    global _bytes
    if key not in _entries:
        _entries[key] = value, size + _BYTES_AN_ENTRY
        _bytes += size + _BYTES_AN_ENTRY
    while _bytes > _MOST_BYTES:
        _bytes -= _entries.popitem(last=False)[1][1]
