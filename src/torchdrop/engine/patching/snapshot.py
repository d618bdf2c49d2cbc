"""The state that a model keeps in plain Python objects, to watch it or to put it back."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

from torchdrop.engine.anatomy.code import values_named_by
from torchdrop.engine.anatomy.origin import own_classes, package_of
from torchdrop.engine.tensors import tensors_in

_CONTAINERS = (dict, list, set, deque)
_MOST_COPIED, _MOST_OPENED = 10_000, 100
"""A longer container is data, such as a vocabulary or a data set, and not state."""
_TORCHS_OWN = frozenset(name for name, v in vars(nn.Module()).items() if isinstance(v, dict | set))


def _items(container: Any) -> list[Any]:
    return list(container.values() if isinstance(container, dict) else container)


class Snapshot:
    """Shallow copies of the attributes of some modules, and of the containers that they reach.

    A module reaches its attributes, the globals that its own code names, and whatever those hold.
    """

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._copies: dict[int, tuple[Any, Any]] = {}
        modules = list(modules)
        classes = {own for module in modules for own in own_classes(type(module))}  # type: ignore[arg-type]
        self._packages = set(map(package_of, classes))
        for module in modules:
            attributes = vars(module)
            self._copies[id(attributes)] = (attributes, dict(attributes))
            self.add(value for name, value in attributes.items() if name not in _TORCHS_OWN)
        self.add(value for cls in classes for value in values_named_by(cls))

    def add(self, values: Iterable[Any]) -> None:
        """Take in further objects, such as the arguments of a call."""
        waiting = list(values)
        while waiting:
            value = waiting.pop()
            if isinstance(value, Tensor | nn.Module | type | str | int | float):
                continue
            # Objects of other packages, such as a trainer or a queue, are none of the model's.
            if isinstance(value, SimpleNamespace) or package_of(type(value)) in self._packages:
                waiting.append(getattr(value, "__dict__", None))
            if isinstance(value, tuple):
                waiting += value[:_MOST_OPENED]
            elif isinstance(value, _CONTAINERS) and id(value) not in self._copies:
                if len(value) <= _MOST_COPIED:
                    self._copies[id(value)] = (value, copy.copy(value))
                waiting += _items(value) if len(value) <= _MOST_OPENED else ()

    def _changed(self) -> Iterator[tuple[Any, Any]]:
        for now, before in self._copies.values():
            if list(map(id, _items(now))) != list(map(id, _items(before))):
                yield now, before

    def holds_new_tensors(self) -> bool:
        """Whether a tensor was stored since, such as a penalty for the loss to read later."""
        for now, before in self._changed():
            known = set(map(id, _items(before)))
            if tensors_in([item for item in _items(now) if id(item) not in known]):
                return True
        return False

    def restore(self) -> None:
        for now, before in self._changed():
            now.clear()
            (now.update if isinstance(now, dict | set) else now.extend)(before)
