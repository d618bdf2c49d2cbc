"""Cutout (DeVries and Taylor, 2017) and random erasing (Zhong et al., 2020)."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from numbers import Real
from typing import Any, Literal

import torch
from torch import Tensor, nn

from torchdrop.extend import (
    ArgumentSite,
    InputSite,
    ModelView,
    Noise,
    Part,
    Rate,
    Site,
    TorchdropError,
    masks,
    validate,
)


@dataclass(eq=False)
class _ImageArgumentSite(ArgumentSite):
    drop: Callable[[Tensor, float], Tensor] = field(kw_only=True)

    def rewrite(self, inputs: dict[str, Any], rate: float) -> dict[str, Any]:
        for name, value in inputs.items():
            if isinstance(value, Tensor) and value.ndim == 4 and value.is_floating_point():
                self.fired = True
                return {name: self.drop(value, rate)}
        return {}


@dataclass(frozen=True)
class Cutout(Noise):
    """With probability ``p``, erase a square of each input image. Nothing is scaled.

    >>> handle = td.apply(model, td.Cutout(0.5, side=0.25))

    Args:
        side: The square's side, as a share of the image's shorter side.
        fill: ``"zero"``, or ``"random"`` for standard normal values, as in random erasing.
    """

    p: Rate = 0.5
    _: KW_ONLY
    side: float = 0.25
    fill: Literal["zero", "random"] = "zero"

    looks_for = "image input"

    def __post_init__(self) -> None:
        super().__post_init__()
        validate.choice("Cutout", "fill", self.fill, "zero", "random")
        is_number = isinstance(self.side, Real) and not isinstance(self.side, bool)
        if not (is_number and 0 < self.side <= 1):
            raise TorchdropError(
                f"Cutout: side is {self.side!r}, but must be a share of the image's side, above 0 "
                "and up to 1, such as 0.25."
            )

    def drop(self, x: Tensor, rate: float) -> Tensor:
        if x.ndim != 4:
            raise TorchdropError(
                "Cutout needs images of shape [batch, channels, height, width], but got "
                f"{tuple(x.shape)}. Point target= at the module that takes them."
            )
        side = max(1, round(self.side * min(x.shape[2:])))

        def span(size: int) -> Tensor:
            start = torch.randint(size - side + 1, (len(x), 1, 1), device=x.device)
            offset = torch.arange(size, device=x.device) - start
            return (offset >= 0) & (offset < side)

        square = span(x.shape[2]).unsqueeze(3) & span(x.shape[3]).unsqueeze(2)
        erased = square & masks.bernoulli((len(x), 1, 1, 1), rate, x.device)
        return torch.where(erased, torch.randn_like(x) if self.fill == "random" else 0, x)

    def find_sites(self, model: ModelView) -> list[Site]:
        if self.target is not None:
            return []
        # At the first convolution, it also acts when handle.loss enters by a submodule.
        stem = next((p for p in model.root.walk() if isinstance(p.module, nn.Conv2d)), None)
        if stem is not None and getattr(stem.module, "in_channels", 0) in (1, 3, 4):
            return self.sites_at(model, stem)
        takes = getattr(model.task_model, "main_input_name", None)
        if takes == "pixel_values" or not (takes or model.token_embeddings):
            return [_ImageArgumentSite("image", model.root, self.p, drop=self.drop)]
        return []

    def sites_at(self, model: ModelView, part: Part) -> list[Site]:
        return [InputSite("image", part, self.p, self.drop)]
