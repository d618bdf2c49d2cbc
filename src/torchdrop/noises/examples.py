"""Dropout with one draw for each example, however the examples lie in a tensor."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torchdrop.extend import Attention, OutputSite, Patch, masks, tensors


@dataclass(eq=False)
class Layout:
    """What passes have shown of the tensors in one layer.

    Args:
        attention: If given, its first pass shows whether sequences run along the first axis.
    """

    attention: Attention | None = None
    time_first: bool | None = None
    batch_size: int | None = None
    _heads: torch.Size | None = None

    def watch(self, patch: Patch) -> None:
        if self.attention is not None and self.time_first is None:
            patch.intercept(self.attention.part.module, attention=True).on_heads.append(self._see)

    def _see(self, heads: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():
            self._heads = heads.shape
        return heads

    def learn(self, x: Tensor, patch: Patch) -> None:
        """Attention has the examples first and its queries last but one, whatever its input has."""
        heads = self._heads
        if self.time_first is not None or heads is None or x.ndim != 3 or len(x) == x.shape[1]:
            return
        steps, rows = x.shape[:2]
        has_rows = heads[0] == rows or (len(heads) == 3 and heads[0] % rows == 0)
        # Windows of an image can look like that too, but the model's input has no such axis.
        given = [value.shape[:2] for value in tensors.tensors_in(patch.inputs)]
        is_given = not given or any(rows in shape for shape in given)
        self.time_first = heads[-2] == steps and has_rows and is_given


@dataclass(eq=False, kw_only=True)
class ExampleSite(OutputSite):
    """Drops a module's whole output for an example, or with ``channel_axis`` each of its channels.

    Args:
        time_first: What the model's structure suggests. A pass may show otherwise.
    """

    time_first: bool = False
    channel_axis: int | None = None
    layout: Layout = field(default_factory=Layout)

    def install(self, patch: Patch, rate: float) -> None:
        self.layout.watch(patch)
        super().install(patch, rate)

    def call(self, patch: Patch, rate: float, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        first = output[0] if type(output) in (tuple, list) and output else output
        sizes = getattr(first, "batch_sizes", None)

        def drop(x: Tensor, p: float) -> Tensor:
            return self.drop_examples(x, p, patch) if sizes is None else self._ragged(x, p, sizes)

        return self.change_output(output, drop, rate)

    def drop_examples(self, x: Tensor, p: float, patch: Patch) -> Tensor:
        layout = self.layout
        if x.ndim == 2 and layout.batch_size and len(x) % layout.batch_size == 0:
            # The feed-forward block flattened batch and time, as OPT's does.
            grouped = (-1, layout.batch_size) if self._is_time_first else (layout.batch_size, -1)
            return self.drop_examples(x.unflatten(0, grouped), p, patch).flatten(0, 1)
        layout.learn(x, patch)
        axis = int(self._is_time_first and x.ndim == 3)
        if x.ndim > 2 and self.channel_axis is None:
            layout.batch_size = x.shape[axis]
        starts = None if axis or self.channel_axis == 1 else packed_starts(x, patch)
        drawn = {axis} if starts is None else {0, 1}
        if self.channel_axis is not None:
            drawn.add(self.channel_axis % x.ndim)
        shape = [size if i in drawn else 1 for i, size in enumerate(x.shape)]
        if starts is None:
            return masks.drop_slices(x, p, shape)
        factors = masks.drop_slices(x.new_ones(shape), p, shape)
        return x * factors.gather(1, starts[..., None].expand(shape))

    @property
    def _is_time_first(self) -> bool:
        return self.time_first if self.layout.time_first is None else self.layout.time_first

    def _ragged(self, x: Tensor, p: float, sizes: Tensor) -> Tensor:
        """The data of a ``PackedSequence``: at each step, the examples that still go on."""
        example = torch.arange(len(x)) - (sizes.cumsum(0) - sizes).repeat_interleave(sizes)
        shape = (int(sizes[0]), 1 if self.channel_axis is None else x.shape[-1])
        return x * masks.drop_slices(x.new_ones(shape), p, shape)[example]


def packed_starts(x: Tensor, patch: Patch) -> Tensor | None:
    """Where each token's example begins, if rows may hold several, marked by ``position_ids``."""
    positions, mask = patch.inputs.get("position_ids"), patch.inputs.get("attention_mask")
    if not isinstance(positions, Tensor) or x.ndim != 3 or positions.shape != x.shape[:2]:
        return None
    if getattr(mask, "ndim", None) == 2:
        return None
    places = torch.arange(x.shape[1], device=x.device)
    return (places * (positions.to(x.device) == 0)).cummax(1).values
