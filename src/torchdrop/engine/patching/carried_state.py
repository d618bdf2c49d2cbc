"""Tensors that the user's own modules carry from call to call, such as an RNN's hidden state.

They are treated as BatchNorm's statistics are: the pass whose output is returned moves them, and
the others run on copies of what the step began with.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from torchdrop.engine.patching.patch import Patch
from torchdrop.engine.recording import is_recorded
from torchdrop.engine.torch_internals import buffers_of, version_of

_Key = tuple[int, str]
_TORCHS_OWN = frozenset(dir(nn.Module()))


def _is_state(value: Any) -> bool:
    if type(value) is tuple:
        return bool(value) and all(type(item) is Tensor for item in value)
    return value is None or (type(value) is Tensor and (is_recorded() or not value.is_inference()))


def _can_be_written(x: Tensor) -> bool:
    return x.layout == torch.strided and not (x.requires_grad or x.is_meta or x.is_nested)


class CarriedState:
    """The tensor attributes and buffers of some modules, at the start of each step."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self._modules = modules
        self._versions: dict[_Key, int] | None = None
        self._written: set[_Key] = set()
        """The tensors that the model changes in place. Only those need a copy."""
        self._start: list[tuple[dict[str, Any], _Key, Any, Tensor | None]] = []

    def _entries(self) -> Iterator[tuple[int, dict[str, Any], str, Any]]:
        for index, module in enumerate(self._modules):
            for store in (vars(module), buffers_of(module)):
                for name, value in store.items():
                    if name not in _TORCHS_OWN and _is_state(value):
                        yield index, store, name, value

    def begin_step(self) -> None:
        if is_recorded():  # the eager steps have shown which tensors are written to
            self._start = [
                (
                    store,
                    (index, name),
                    value,
                    value.clone() if value is not None and (index, name) in self._written else None,
                )
                for index, store, name, value in self._entries()
            ]
            return
        is_first, before, self._versions = self._versions is None, self._versions or {}, {}
        self._start = []
        for index, store, name, value in self._entries():
            key, copy = (index, name), None
            if isinstance(value, Tensor) and _can_be_written(value):
                self._versions[key] = version_of(value)
                if before.get(key, self._versions[key]) != self._versions[key]:
                    self._written.add(key)
                copy = value.clone() if is_first or key in self._written else None
            self._start.append((store, key, value, copy))

    def lend(self, patch: Patch, skipped: list[nn.Module]) -> None:
        """Give a pass the state that the step began with, and keep it from changing that.

        Args:
            skipped: Modules that the pass will not run. What they have stored must stay readable.
        """
        inside = {inner for module in skipped for inner in module.modules()} if self._start else ()
        for store, (index, name), value, copy in self._start:
            if self._modules[index] not in inside:
                patch.set_item(store, name, value if copy is None else copy.clone())

    def end_step(self) -> None:
        for _, key, value, copy in self._start:
            if copy is not None and key not in self._written and not value.equal(copy):
                self._written.add(key)  # by way of .data, which has no version
        self._start = []
