"""Cutout (DeVries and Taylor, 2017) and random erasing (Zhong et al., 2020)."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

import torch
from torch import Tensor, nn

from torchdrop.engine import masks
from torchdrop.engine.anatomy import Anatomy
from torchdrop.engine.anatomy.ends import find_token_embeddings
from torchdrop.engine.anatomy.parts import Part
from torchdrop.engine.method.noise import Noise
from torchdrop.engine.method.rates import Rate, check_choice, is_number
from torchdrop.engine.method.sites import Drop, InputSite, RewriteSite, Site
from torchdrop.engine.stage import Inputs, Stage
from torchdrop.errors import TorchdropError


@dataclass(eq=False)
class _ArgumentSite(RewriteSite):
    drop: Drop = field(kw_only=True)

    def rewrite(self, stage: Stage, rate: float, inputs: Inputs) -> Inputs:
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

    _needs = "image input"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("Cutout", "fill", self.fill, "zero", "random")
        if not (is_number(self.side) and 0 < self.side <= 1):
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
        erased = square & masks.coins((len(x), 1, 1, 1), rate, x.device)
        return torch.where(erased, torch.randn_like(x) if self.fill == "random" else 0, x)

    def _find(self, anatomy: Anatomy) -> list[Site]:
        if self.target is not None:
            return []
        # At the first convolution, it also acts when handle.loss enters by a submodule.
        stem = next((p for p in anatomy.root.walk() if isinstance(p.module, nn.Conv2d)), None)
        if stem is not None and getattr(stem.module, "in_channels", 0) in (1, 3, 4):
            return self._at(anatomy, stem)
        takes = getattr(anatomy.task_model, "main_input_name", None)
        if takes == "pixel_values" or not (takes or find_token_embeddings(anatomy.root)):
            return [_ArgumentSite("image", anatomy.root, self.p, drop=self.drop)]
        return []

    def _at(self, anatomy: Anatomy, part: Part) -> list[Site]:
        return [InputSite("image", part, self.p, self.drop)]
