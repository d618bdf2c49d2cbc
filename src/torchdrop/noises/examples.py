"""Dropout with one draw for each example, however the examples lie in a tensor."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torchdrop.extend import BatchAxis, OutputSite, Patch, masks


@dataclass(eq=False)
class Layout:
    """The batch size in one library layer, whose feed-forward block may flatten batch and time."""

    batch_size: int | None = None
    flattens: bool = False


@dataclass(eq=False, kw_only=True)
class ExampleSite(OutputSite):
    """Drops a module's whole output for an example, or with ``channel_axis`` each of its channels.

    Args:
        examples: Where they lie. Without it, they are on the first axis.
    """

    examples: BatchAxis | None = None
    channel_axis: int | None = None
    layout: Layout = field(default_factory=Layout)

    def install(self, patch: Patch, rate: float) -> None:
        if self.examples is not None:
            self.examples.watch(patch)
        super().install(patch, rate)

    def call(self, patch: Patch, rate: float, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        first = output[0] if type(output) in (tuple, list) and output else output
        sizes = getattr(first, "batch_sizes", None)
        if sizes is not None:  # a PackedSequence says where its examples are
            self.examples = None

        def drop(x: Tensor, p: float) -> Tensor:
            return self.drop_examples(x, p, patch) if sizes is None else self._ragged(x, p, sizes)

        return self.change_output(output, drop, rate)

    def drop_examples(self, x: Tensor, p: float, patch: Patch) -> Tensor:
        examples, layout = self.examples, self.layout
        view, axis = examples.split(x, patch) if examples else (x, 0)
        if view.ndim > x.ndim > 2 and axis == 1:  # the model stacked several views of the batch
            view, axis = x, 0
        if examples and examples.is_known and examples.given is None:
            if x.ndim > 2 and self.channel_axis is None:
                if layout.flattens or not patch.is_recorded:  # a graph should store no size
                    layout.batch_size = x.shape[axis]
            elif x.ndim == 2 and layout.batch_size and len(x) % layout.batch_size == 0:
                view = x.unflatten(0, (layout.batch_size, -1))  # as in OPT
                layout.flattens = True
        starts = None if axis or self.channel_axis == 1 else packed_starts(view, patch)
        drawn = {axis} if starts is None else {0, 1}
        if self.channel_axis is not None:
            drawn.add(self.channel_axis % view.ndim)
        shape = [size if i in drawn else 1 for i, size in enumerate(view.shape)]
        if starts is None:
            dropped = masks.drop_slices(view, p, shape)
        else:
            factors = masks.drop_slices(x.new_ones(shape), p, shape)
            dropped = view * factors.gather(1, starts[..., None].expand(shape))
        return dropped if view is x else dropped.reshape(x.shape)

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
