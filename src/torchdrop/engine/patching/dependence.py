"""Follows, through a real pass, which elements depend on one slice of the input.

Each operation is run once more, on copies in which the dependent elements are NaN. That happens
below the model's Python code, which therefore runs once and never sees a NaN.
"""

from __future__ import annotations

import re
from collections import deque
from functools import reduce
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from torchdrop.engine.tensors import tensors_in
from torchdrop.engine.torch_internals import DispatchMode, map_tensors, writes_to_input

# BatchNorm does mix the examples, but that says nothing about where they lie.
_AS_ITS_INPUT = re.compile(r"batch_norm|dropout|^(_to_copy|to|clone|contiguous)$")
# These read a shape alone, or would stop a device at a NaN.
_UNFOLLOWED = re.compile(r"_like$|^new_|^(fill|zero)_$|cross_entropy|assert")
_RECENT = 32


def _is_followed(x: Tensor) -> bool:
    plain = type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided and not x.is_nested
    # A tensor without axes is a statistic of the whole batch, and a boolean one is a mask.
    return plain and x.ndim > 0 and x.numel() > 0 and x.dtype != torch.bool


class Dependence:
    """The elements that depend on those that were marked.

    Marks are kept by storage, so that views and writes through views need no handling.
    """

    def __init__(self) -> None:
        self._marks: WeakKeyDictionary[Any, Tensor] = WeakKeyDictionary()

    def of(self, x: Tensor) -> Tensor | None:
        """Booleans of the tensor's shape, or None if nothing in its storage is marked."""
        marks = self._marks.get(x.untyped_storage()) if _is_followed(x) else None
        if marks is None or len(marks) * x.element_size() != x.untyped_storage().nbytes():
            return None
        return marks.as_strided(x.shape, x.stride(), x.storage_offset())

    def mark(self, x: Tensor, where: Tensor | bool) -> None:
        if not _is_followed(x):
            return
        if self.of(x) is None:
            size = x.untyped_storage().nbytes() // x.element_size()
            self._marks[x.untyped_storage()] = x.new_zeros(size, dtype=torch.bool)
        marks = self.of(x)
        assert marks is not None
        marks[...] = where

    def follow(self, operation: Any, args: Any, kwargs: Any, result: Any) -> None:
        """Mark the result of an operation that has just run."""
        inputs, name = tensors_in([args, kwargs]), operation.overloadpacket.__name__
        found = [marks for x in inputs if (marks := self.of(x)) is not None]
        if not found or _UNFOLLOWED.search(name) or torch.Tag.inplace_view in operation.tags:
            return
        shared = [] if writes_to_input(operation) else filter(_is_followed, inputs)
        views = {x.untyped_storage() for x in shared}
        outputs = tensors_in(result)
        new = [x for x in outputs if _is_followed(x) and x.untyped_storage() not in views]
        if not new:
            return
        passed_on: list[Tensor | None]
        if _AS_ITS_INPUT.search(name):
            passed_on = [self.of(inputs[0])]
        elif name == "embedding":
            passed_on = [None if (ids := self.of(inputs[1])) is None else ids[..., None]]
        elif torch.Tag.pointwise in operation.tags:
            passed_on = [reduce(torch.logical_or, (marks.to(new[0].device) for marks in found))]
        else:
            passed_on = self._with_nan(operation, args, kwargs, outputs)
        for x, marks in zip(outputs, passed_on, strict=False):
            if marks is not None and any(x is one for one in new):
                self.mark(x, marks.to(x.device))

    def _with_nan(self, operation: Any, args: Any, kwargs: Any, outputs: list[Tensor]) -> list[Any]:
        is_random = torch.Tag.nondeterministic_seeded in operation.tags
        if is_random and not re.search("attention|rnn|lstm|gru", str(operation)):
            return []
        moves_ids = not any(x.is_floating_point() or x.is_complex() for x in outputs)
        if moves_ids and any(x.is_floating_point() for x in tensors_in([args, kwargs])):
            return []

        def with_nan(x: Tensor) -> Tensor:
            marks = self.of(x)
            x = x.float() if moves_ids and x.dtype == outputs[0].dtype else x
            can_hold_nan = x.is_floating_point() or x.is_complex()
            return (
                x.masked_fill(marks, torch.nan) if marks is not None and can_hold_nan else x.clone()
            )

        device = outputs[0].device
        try:
            with torch.random.fork_rng(
                [] if device.type == "cpu" else [device], is_random, device_type=device.type
            ):
                args, kwargs = map_tensors(with_nan, (args, kwargs))
                again = tensors_in(operation(*args, **kwargs))
        except (RuntimeError, IndexError):  # as for indices, which cannot be floats
            return []
        return [
            x.isnan() & ~real.isnan() if x.shape == real.shape and _is_followed(real) else None
            for x, real in zip(again, outputs, strict=True)
        ]


class Following(DispatchMode):
    """While it is entered, some ``Dependence`` objects follow every operation.

    Attributes:
        recent: Each follower's marks on the latest floating-point results, the newest first.
    """

    def __init__(self, followers: dict[Any, Dependence]) -> None:
        super().__init__()
        self._followers = followers
        self.recent: deque[dict[Any, Tensor | None]] = deque(maxlen=_RECENT)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        # Another library's operation may talk to other ranks, and must not run twice.
        if getattr(func, "namespace", None) == "aten":
            for dependence in self._followers.values():
                dependence.follow(func, args, kwargs or {}, result)
            if isinstance(result, Tensor) and result.is_floating_point() and result.ndim > 1:
                self.recent.appendleft(
                    {key: one.of(result) for key, one in self._followers.items()}
                )
        return result
