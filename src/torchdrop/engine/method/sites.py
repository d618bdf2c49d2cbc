"""Sites: the places where a noise drops, and the usual ways to act at one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchdrop.engine import masks
from torchdrop.engine.anatomy.own_noise import Knob
from torchdrop.engine.anatomy.parts import Part
from torchdrop.engine.method.rates import Rate, rate_at
from torchdrop.engine.stage import Inputs, Stage
from torchdrop.engine.trees import has_main_output, main_input, map_output, with_input
from torchdrop.errors import TorchdropError

Drop = Callable[[Tensor, float], Tensor]


@dataclass(frozen=True)
class SiteInfo:
    """A place that drops, as ``handle.sites`` shows it."""

    method: str
    kind: str
    path: str
    rate: float


@dataclass(eq=False)
class Site:
    """A place that drops. A subclass says how, in ``call`` or in ``install``."""

    kind: str
    part: Part
    setting: Rate
    _: KW_ONLY
    method: str = ""
    share: float = 1.0
    """The part of the setting that applies here, for rates that grow with depth."""
    silences: tuple[Knob, ...] = ()
    """The model's own rates that this site replaces, and so sets to 0."""
    covers: tuple[str, ...] = ()
    """The paths of more general sites that have no effect because of this one."""
    via: str = "forward"
    """The method of the module that the site wraps."""
    fired: bool = False

    acts_at_zero = False
    """Whether a rate of 0 still changes something, by replacing the model's own."""
    is_own = False
    """Whether the site only sets a rate of the model's own, and so cannot see itself fire."""

    @property
    def path(self) -> str:
        return self.part.path

    def rate(self, progress: float) -> float:
        return self.share * rate_at(self.setting, progress)

    def install(self, stage: Stage, rate: float) -> None:
        stage.wrap(self.part.module, partial(self.call, stage, rate), method=self.via)

    def call(self, stage: Stage, rate: float, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError


@dataclass(eq=False)
class OutputSite(Site):
    """Drops from a module's output."""

    drop: Drop = masks.dropout

    def call(self, stage: Stage, rate: float, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        if not has_main_output(output):
            raise TorchdropError(
                f"{self.method} cannot drop from {self.path!r}, which returns "
                f"{type(output).__name__} and not a tensor of floats. Target a module inside it."
            )
        self.fired = True
        return map_output(lambda x: self.drop(x, rate), output)


@dataclass(eq=False)
class InputSite(Site):
    """Drops from a module's first input."""

    drop: Drop = masks.dropout

    def change(self, stage: Stage, x: Tensor, rate: float) -> Tensor:
        return self.drop(x, rate)

    def call(self, stage: Stage, rate: float, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if found := main_input(args, kwargs):
            self.fired = True
            args, kwargs = with_input(args, kwargs, found[0], self.change(stage, found[1], rate))
        return forward(*args, **kwargs)


@dataclass(eq=False)
class ReplacingSite(InputSite):
    """Dropout on a module's input, in place of any that the model applied just before.

    That is told from the tensors, not from names: RoBERTa's head calls one dropout module twice,
    and only the second call is the one to replace.
    """

    _follows_multiple: bool | None = None

    acts_at_zero = True

    def install(self, stage: Stage, rate: float) -> None:
        stage.tracks_dropout = True
        super().install(stage, rate)

    def change(self, stage: Stage, x: Tensor, rate: float) -> Tensor:
        last, stage.last_dropout = stage.last_dropout, None
        if last is not None:
            source, dropped, own_rate = last
            if x is dropped or self._is_multiple(x, dropped):
                if own_rate == rate:
                    return x
                if x is not dropped:
                    source = (source.reshape(x.shape) * _ratio(x, dropped)).to(x.dtype)
                x = source
        return masks.dropout(x, rate)

    def _is_multiple(self, x: Tensor, dropped: Tensor) -> bool:
        """Whether only a cast, a reshape or a scaling lies between, as before T5's head.

        Compared once, since it waits for the device.
        """
        if x.numel() != dropped.numel():
            return False
        if self._follows_multiple is None and x.any():
            with torch.no_grad():
                scaled = dropped.reshape(x.shape).float() * _ratio(x, dropped)
                self._follows_multiple = torch.allclose(x.float(), scaled, rtol=0.02, atol=1e-6)
        return bool(self._follows_multiple)


def _ratio(x: Tensor, base: Tensor) -> Tensor:
    x, base = x.detach().float().flatten(), base.detach().float().flatten()
    return (x * base).sum() / base.square().sum().clamp(min=1e-30)


@dataclass(eq=False)
class RewriteSite(Site):
    """Changes the arguments of the model's call."""

    def install(self, stage: Stage, rate: float) -> None:
        stage.rewrites.append(partial(self.rewrite, stage, rate))

    def rewrite(self, stage: Stage, rate: float, inputs: Inputs) -> Inputs:
        """The arguments to replace, by name."""
        raise NotImplementedError
