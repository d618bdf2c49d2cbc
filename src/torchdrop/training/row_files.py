"""The files in which a run keeps what it knows of its training rows. None holds a row's text."""

from __future__ import annotations

import hashlib
import io
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

import numpy as np

from torchdrop.data.examples import Examples
from torchdrop.data.likeness import plain_key
from torchdrop.errors import TorchdropError
from torchdrop.scoring.novelty import Novelty

TRAINED_ROWS, HELD_OUT, NOVELTY = "trained_rows.npz", "held_out.npz", "novelty.npz"
_FROZEN = "frozen."


def row_keys(examples: Examples, exact: bool = False) -> Any:
    """Return a hash of each row's input. Unless ``exact``, it ignores case and punctuation."""
    rows = examples.contents() if exact or examples.hashes else map(plain_key, examples.inputs)
    hashes = (hashlib.blake2b(ascii(row).encode(), digest_size=8).digest() for row in rows)
    return np.frombuffer(b"".join(hashes), "<u8")


def pack_trained_rows(examples: Examples) -> bytes:
    return _pack({"keys": np.unique(row_keys(examples))})


def read_trained_rows(content: bytes) -> Any:
    return _read(TRAINED_ROWS, content)["keys"]


def pack_held_out(examples: Examples, lines: Sequence[Any]) -> bytes:
    """Keep each row's lines of outputs under its input, which outlasts a change of format."""
    keys, sizes = row_keys(examples, exact=True), list(map(len, lines))
    return _pack({"keys": keys, "sizes": sizes, "outputs": np.concatenate(lines)})


def read_held_out(content: bytes, examples: Examples) -> dict[int, Any]:
    """Return the lines of those rows that have any, by their position."""
    arrays = _read(HELD_OUT, content)
    lines = np.split(arrays["outputs"], arrays["sizes"].cumsum()[:-1])
    known = dict(zip(arrays["keys"], lines, strict=True))
    return {i: known[key] for i, key in enumerate(row_keys(examples, exact=True)) if key in known}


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
