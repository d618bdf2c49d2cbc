"""DropHead (Zhou et al., 2020)."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

from torch import Tensor

from torchdrop.extend import (
    Attention,
    BatchAxis,
    ModelView,
    Noise,
    Part,
    Patch,
    Rate,
    Site,
    TorchdropError,
    masks,
    tensors,
    validate,
)


def drop_heads(x: Tensor, p: float, axis: int, batch_axis: int = 0) -> Tensor:
    """Zero heads for each example, and scale by heads/kept."""
    shape = [n if i in (batch_axis, axis) else 1 for i, n in enumerate(x.shape)]
    kept = masks.bernoulli(shape, 1 - p, x.device).to(x.dtype)
    return x * (kept * shape[axis] / kept.sum(axis, keepdim=True).clamp(min=1))


@dataclass(eq=False, kw_only=True)
class _JoinedHeadsSite(Site):
    """The input of the output projection, which has the heads side by side."""

    heads: int
    examples: BatchAxis

    def install(self, patch: Patch, rate: float) -> None:
        self.examples.watch(patch)
        super().install(patch, rate)

    def call(self, patch: Patch, rate: float, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if found := tensors.main_input(args, kwargs):
            self.fired, (key, x) = True, found
            view, axis = self.examples.split(x, patch)
            dropped = drop_heads(view.unflatten(-1, (self.heads, -1)), rate, view.ndim - 1, axis)
            args, kwargs = tensors.with_input(args, kwargs, key, dropped.reshape(x.shape))
        return forward(*args, **kwargs)


@dataclass(eq=False, kw_only=True)
class _HeadsSite(Site):
    """Attention weights, or a fused kernel's output. The libraries' have the examples first."""

    heads: int | None
    examples: BatchAxis | None

    def install(self, patch: Patch, rate: float) -> None:
        if self.examples is not None:
            self.examples.watch(patch)
        drop = partial(self._drop, patch, rate)
        patch.intercept(self.part.module, attention=True).on_heads.append(drop)

    def _drop(self, patch: Patch, rate: float, x: Tensor) -> Tensor:
        self.fired = True
        view, batch = self.examples.split(x, patch) if self.examples else (x, 0)
        if view.ndim == 3 and self.heads and len(x) % self.heads == 0 and batch == 0:
            view = x.unflatten(0, (-1, self.heads))
        if view.ndim > 3:
            # Queries and keys are the last two axes, unless the examples are there.
            last = view.ndim - (1 if batch < view.ndim - 2 else 0)
            others = [axis for axis in range(last) if axis != batch]
            fitting = [axis for axis in others if view.shape[axis] == self.heads]
            if last < view.ndim or len(fitting) == 1:
                return drop_heads(view, rate, (fitting or others)[0], batch).reshape(x.shape)
        raise TorchdropError(
            f"DropHead cannot tell the heads in {self.path!r}, whose attention weights have shape "
            f"{tuple(x.shape)}. Give that module a `num_heads` attribute."
        )


@dataclass(frozen=True)
class DropHead(Noise):
    """Drop whole attention heads for each example, and scale by heads/kept.

    >>> handle = td.apply(model, td.DropHead(0.1))

    Args:
        batch_axis: The axis of the examples where it drops, if the first pass cannot show that.
    """

    p: Rate = 0.1
    _: KW_ONLY
    batch_axis: int | None = None

    looks_for = "attention"

    def __post_init__(self) -> None:
        super().__post_init__()
        validate.axis("DropHead", "batch_axis", self.batch_axis)

    def find_sites(self, model: ModelView) -> list[Site]:
        sites = [site for found in model.attentions for site in self._within(model, found)]
        return list({site.path: site for site in sites}.values())

    def sites_at(self, model: ModelView, part: Part) -> list[Site]:
        return self._within(model, model.as_attention(part))

    def _within(self, model: ModelView, attention: Attention) -> list[Site]:
        part, heads = attention.part, attention.heads
        if attention.kernel is None and not attention.is_one_head:
            own = BatchAxis(model, part, "DropHead", self.batch_axis) if part.is_own_code else None
            return [_HeadsSite("heads", part, self.p, heads=heads, examples=own)]
        if attention.output is None or heads is None:
            return []
        # Heads in a fused kernel, or in a module each, first meet at the output projection.
        examples = BatchAxis(model, attention.output, "DropHead", self.batch_axis)
        return [_JoinedHeadsSite("heads", attention.output, self.p, heads=heads, examples=examples)]
