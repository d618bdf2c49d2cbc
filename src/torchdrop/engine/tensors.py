"""Finding and replacing tensors in the containers that models take and return."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from torchdrop.engine.torch_internals import base_of

__all__ = ["is_cache", "is_same_memory", "main_input", "map_output", "tensors_in", "with_input"]


def tensors_in(value: Any) -> list[Tensor]:
    """Every tensor in nested dicts, lists, tuples, namespaces and dataclasses, in order."""
    found, waiting = [], [value]
    while waiting:
        item = waiting.pop()
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, list | tuple):
            waiting += reversed(item)
        elif isinstance(item, Mapping):
            waiting.append(list(item.values()))
        elif isinstance(item, SimpleNamespace):
            waiting.append(vars(item))
        elif dataclasses.is_dataclass(item) and not isinstance(item, type):
            waiting.append([getattr(item, f.name, None) for f in dataclasses.fields(item)])
    return found


def with_item(sequence: Any, index: int, item: Any) -> Any:
    """A copy of a list, tuple or named tuple with one item replaced."""
    items = [*sequence[:index], item, *sequence[index + 1 :]]
    return type(sequence)(*items) if hasattr(sequence, "_fields") else type(sequence)(items)


def map_output(change: Callable[[Tensor], Tensor], output: Any) -> Any:
    """Change a module's main output: the tensor itself, or the first item of a tuple."""
    if isinstance(output, Tensor):
        return change(output)
    if hasattr(output, "batch_sizes"):  # a PackedSequence
        return output._replace(data=change(output.data))
    return with_item(output, 0, map_output(change, output[0]))


def has_main_output(output: Any) -> bool:
    """Whether ``map_output`` would find a floating-point tensor to change."""
    if isinstance(output, list | tuple) and output:
        return has_main_output(output[0])
    return isinstance(output, Tensor) and output.is_floating_point()


def main_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[int | str, Tensor] | None:
    """The position or keyword of a call's first tensor argument, and that tensor."""
    if args and isinstance(args[0], Tensor):
        return 0, args[0]
    named = [("hidden_states", kwargs["hidden_states"])] if "hidden_states" in kwargs else []
    for key, value in [*enumerate(args), *named, *kwargs.items()]:
        if isinstance(value, Tensor):
            return key, value  # type: ignore[return-value]
    return None


def with_input(
    args: tuple[Any, ...], kwargs: dict[str, Any], key: int | str, value: Any
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Copies of a call's arguments, with the one at that position or keyword replaced."""
    if isinstance(key, int):
        return with_item(args, key, value), kwargs
    return args, {**kwargs, key: value}


def is_same_memory(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors are one, or views from the same place on."""
    if torch.compiler.is_compiling():  # a compiled tensor has no address
        return base_of(first) is base_of(second) and first.numel() == second.numel()
    return first.data_ptr() == second.data_ptr()


def is_cache(value: Any) -> bool:
    """Whether this is a key-value cache, which the model writes to as it runs."""
    if value is None or type(value) in (bool, int, float, str, tuple, list, dict):
        return False  # the compiler cannot read these classes' bases
    return any(cls.__name__.endswith("Cache") for cls in type(value).__mro__)
