"""Turns the state that methods keep between steps into JSON values, and back."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


def to_json(memory: Mapping[str, Any]) -> dict[str, Any]:
    """The entries whose keys do not start with "_". Lists and dicts are copied."""
    return {key: _plain(value) for key, value in memory.items() if not key.startswith("_")}


def restore(memory: dict[str, Any], saved: Mapping[str, Any]) -> None:
    """Replace the entries that ``to_json`` saves. Tensors come back on the CPU."""
    unsaved = {key: value for key, value in memory.items() if key.startswith("_")}
    memory.clear()
    memory.update(unsaved | {key: _restored(value) for key, value in saved.items()})


def _plain(value: Any) -> Any:
    if isinstance(value, Tensor):
        return {"tensor": value.tolist(), "dtype": str(value.dtype).removeprefix("torch.")}
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def _restored(value: Any) -> Any:
    if isinstance(value, Mapping) and value.keys() == {"tensor", "dtype"}:
        return torch.tensor(value["tensor"], dtype=getattr(torch, value["dtype"]))
    if isinstance(value, Mapping):
        return {key: _restored(item) for key, item in value.items()}
    return [_restored(item) for item in value] if isinstance(value, list) else value
