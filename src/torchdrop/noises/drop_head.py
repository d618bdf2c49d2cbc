"""DropHead (Zhou et al., 2020)."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial

from torch import Tensor

from torchdrop.extend import (
    Attention,
    InputSite,
    ModelView,
    Noise,
    Part,
    Patch,
    Rate,
    Site,
    TorchdropError,
    masks,
)


def drop_heads(x: Tensor, p: float, axis: int) -> Tensor:
    """Zero heads for each example on the first axis, and scale by heads/kept."""
    shape = [n if i in (0, axis) else 1 for i, n in enumerate(x.shape)]
    kept = masks.bernoulli(shape, 1 - p, x.device).to(x.dtype)
    return x * (kept * shape[axis] / kept.sum(axis, keepdim=True).clamp(min=1))


def _drop_joined(heads: int, x: Tensor, p: float) -> Tensor:
    return drop_heads(x.unflatten(-1, (heads, -1)), p, x.ndim - 1).flatten(-2)


@dataclass(eq=False)
class _HeadsSite(Site):
    heads: int | None = field(kw_only=True)

    def install(self, patch: Patch, rate: float) -> None:
        patch.intercept(self.part.module, attention=True).on_heads.append(partial(self._drop, rate))

    def _drop(self, rate: float, x: Tensor) -> Tensor:
        self.fired = True
        if x.ndim > 3:
            sizes = list(x.shape[1:-1])
            return drop_heads(x, rate, 1 + (sizes.index(self.heads) if self.heads in sizes else 0))
        if self.heads and len(x) % self.heads == 0:
            return drop_heads(x.unflatten(0, (-1, self.heads)), rate, 1).flatten(0, 1)
        raise TorchdropError(
            f"DropHead cannot tell the heads in {self.path!r}, whose attention weights have shape "
            f"{tuple(x.shape)}. Give that module a `num_heads` attribute."
        )


@dataclass(frozen=True)
class DropHead(Noise):
    """Drop whole attention heads for each example, and scale by heads/kept.

    >>> handle = td.apply(model, td.DropHead(0.1))
    """

    p: Rate = 0.1

    looks_for = "attention"

    def find_sites(self, model: ModelView) -> list[Site]:
        sites = [site for attention in model.attentions for site in self._within(attention)]
        return list({site.path: site for site in sites}.values())

    def sites_at(self, model: ModelView, part: Part) -> list[Site]:
        return self._within(model.as_attention(part))

    def _within(self, attention: Attention) -> list[Site]:
        if attention.kernel is None and not attention.is_one_head:
            return [_HeadsSite("heads", attention.part, self.p, heads=attention.heads)]
        if attention.output is None or attention.heads is None:
            return []
        # Heads in a fused kernel, or in a module each, first meet at the output projection.
        drop = partial(_drop_joined, attention.heads)
        return [InputSite("heads", attention.output, self.p, drop)]
