"""The files in which a run keeps what it knows of its training rows. None holds a row's text."""

from __future__ import annotations

import hashlib
import io
import zipfile
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import numpy as np

from torchdrop.data.examples import Examples
from torchdrop.data.likeness import plain_key
from torchdrop.errors import TorchdropError
from torchdrop.scoring.novelty import Novelty

TRAINED_ROWS, HELD_OUT, NOVELTY = "trained_rows.npz", "held_out.npz", "novelty.npz"
_FROZEN = "frozen."


def row_keys(examples: Examples) -> Any:
    """Return a 64-bit hash of each row's input, whatever its case, spacing and punctuation."""
    plain = examples.contents() if examples.hashes else map(plain_key, examples.inputs)
    hashes = (hashlib.blake2b(ascii(row).encode(), digest_size=8).digest() for row in plain)
    return np.frombuffer(b"".join(hashes), "<u8")


def pack_trained_rows(examples: Examples) -> bytes:
    return _pack({"keys": np.unique(row_keys(examples))})


def read_trained_rows(content: bytes) -> Any:
    return _read(TRAINED_ROWS, content)["keys"]


def pack_held_out(outputs: Mapping[int, Any]) -> bytes:
    """Take the lines of each row's outputs, by the row's number in its file."""
    lines = list(outputs.values())
    sizes = list(map(len, lines))
    return _pack({"rows": list(outputs), "sizes": sizes, "outputs": np.concatenate(lines)})


def read_held_out(content: bytes) -> dict[int, Any]:
    arrays = _read(HELD_OUT, content)
    lines = np.split(arrays["outputs"], arrays["sizes"].cumsum()[:-1])
    return dict(zip(arrays["rows"].tolist(), lines, strict=True))


def pack_novelty(novelty: Novelty, frozen: Mapping[str, Any]) -> bytes:
    """``frozen`` has the encoder's weights from before fine-tuning, where that changed them."""
    return _pack(vars(novelty) | {_FROZEN + name: values for name, values in frozen.items()})


def read_novelty(content: bytes) -> tuple[Novelty, dict[str, Any]]:
    arrays = _read(NOVELTY, content)
    novelty = Novelty(*(arrays.pop(field.name) for field in fields(Novelty)))
    return novelty, {name.removeprefix(_FROZEN): values for name, values in arrays.items()}


def _pack(arrays: Mapping[str, Any]) -> bytes:
    np.savez(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue()


def _read(name: str, content: bytes) -> dict[str, Any]:
    try:
        with np.load(io.BytesIO(content)) as arrays:
            return dict(arrays)
    except (ValueError, EOFError, zipfile.BadZipFile):
        raise TorchdropError(f"The run's {name} is damaged. Restore it, or fit again.") from None
