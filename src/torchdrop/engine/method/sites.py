"""Sites: the places where a noise acts, and the usual ways to act at one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchdrop.engine.anatomy.own_noise import RateAttribute
from torchdrop.engine.anatomy.parts import Part
from torchdrop.engine.method.rates import Rate, Schedule
from torchdrop.engine.patching import masks
from torchdrop.engine.patching.patch import Inputs, Patch
from torchdrop.engine.recording import is_recorded
from torchdrop.engine.tensors import has_main_output, main_input, map_output, with_input
from torchdrop.errors import TorchdropError

Drop = Callable[[Tensor, float], Tensor]
HIGHEST_SCALED_RATE = 0.9
"""``handle.strength`` raises no rate above this."""


@dataclass(eq=False)
class Site:
    """A place in a model where a noise acts. A subclass overrides ``call`` or ``install``.

    Args:
        kind: What is dropped there, in a word or two. Two noises cannot share a kind and a path.
        part: The module.
        p: The rate: a number or a ``Schedule``.
        scale: A factor on ``p``, for rates that grow with depth.
        replaces: The model's own rates that are set to 0 while this site acts.
        overrides: The paths of plain dropout sites that have no effect because of this one.
        method_name: The method of the module that ``call`` wraps.
        required: Whether it is an error, and not a warning, if the site never acts.
        note: A few words on how the site acts, which ``td.inspect`` shows.

    Attributes:
        fired: Set it to True when the site acts. A site that never does is reported.
        memory: State that lasts between steps, and through copies and pickles of the model. Its
            numbers and tensors go into ``handle.state_dict()``, unless their key starts with "_".
        acts_at_zero: Whether the site is installed at rate 0 too, to replace the model's noise.
        is_own_noise: Whether the site only sets the rate of the model's own dropout. Such a site
            need not set ``fired``, and gives way to a more specific one.
        is_withdrawn: Set if the pass under way has shown that the noise does not want the site.
    """

    kind: str
    part: Part
    p: Rate
    _: KW_ONLY
    scale: float = 1.0
    replaces: tuple[RateAttribute, ...] = ()
    overrides: tuple[str, ...] = ()
    method_name: str = "forward"
    required: bool = False
    note: str = ""
    noise_name: str = field(default="", init=False)
    strength: float = field(default=1.0, init=False)
    memory: dict[str, Any] = field(default_factory=dict, init=False, repr=False)

    acts_at_zero = is_own_noise = is_withdrawn = _fired = _fired_eagerly = False

    @property
    def fired(self) -> bool:
        return self._fired

    @fired.setter
    def fired(self, value: bool) -> None:
        if not torch.compiler.is_compiling():
            self._fired = self._fired_eagerly = value
        elif not self._fired_eagerly:  # within a checkpoint, the compiler allows no assignment
            self._fired = value

    @property
    def path(self) -> str:
        """Where the site is, as ``target=`` and ``handle.sites`` name it."""
        return self.part.path

    def rate(self, progress: float) -> float:
        """The rate at a point of training, from 0 to 1, and at the handle's strength."""
        given = self.scale * (self.p(progress) if isinstance(self.p, Schedule) else float(self.p))
        if self.strength == 1:
            return given
        if isinstance(given, Tensor):
            return (given * self.strength).minimum(given.clamp(min=HIGHEST_SCALED_RATE))
        return min(given * self.strength, max(given, HIGHEST_SCALED_RATE))

    def setup(self) -> None:
        """Fill ``memory``. It is called once, by ``td.apply`` or when the module first appears."""

    def install(self, patch: Patch, rate: float) -> None:
        """Record the site's changes for one noisy pass. By default, wrap the module in ``call``."""
        patch.wrap(self.part.module, partial(self.call, patch, rate), method=self.method_name)

    def prepare(self, patch: Patch) -> None:
        """Record changes that every pass of a step needs, so that they differ in noise alone."""

    def call(self, patch: Patch, rate: float, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run in place of the module's ``forward``, which it is given with its arguments."""
        raise NotImplementedError


@dataclass(eq=False)
class OutputSite(Site):
    """Applies ``drop(x, rate)`` to a module's output, or to the first item of a tuple."""

    drop: Drop = masks.dropout

    def call(self, patch: Patch, rate: float, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.change_output(forward(*args, **kwargs), self.drop, rate)

    def change_output(self, output: Any, drop: Drop, rate: float) -> Any:
        if type(output) is Tensor and output.is_floating_point():
            if not self._fired_eagerly:
                self.fired = True
            return drop(output, rate)
        if not has_main_output(output):
            raise TorchdropError(
                f"{self.noise_name.lower()} cannot drop from {self.path!r}, which returns "
                f"{type(output).__name__} and not a tensor of floats. Target a module inside it."
            )
        self.fired = True
        return map_output(lambda x: drop(x, rate), output)


@dataclass(eq=False)
class InputSite(Site):
    """Applies ``drop(x, rate)`` to a module's first tensor argument."""

    drop: Drop = masks.dropout

    def call(self, patch: Patch, rate: float, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if found := main_input(args, kwargs):
            self.fired = True
            if len(args) == 1 and found[0] == 0:
                return forward(self._change(patch, found[1], rate), **kwargs)
            args, kwargs = with_input(args, kwargs, found[0], self._change(patch, found[1], rate))
        return forward(*args, **kwargs)

    def _change(self, patch: Patch, x: Tensor, rate: float) -> Tensor:
        return self.drop(x, rate)


@dataclass(eq=False)
class DropoutSite(InputSite):
    """An ``InputSite`` that replaces any dropout that the model applied just before the module.

    That is told from the tensors, not from names: RoBERTa's head calls one dropout module twice,
    and only the second call is the one to replace.
    """

    _follows_multiple: bool | None = field(default=None, init=False)
    _replaced: list[nn.Module] | None = field(default=None, init=False)
    """The modules whose dropout it has followed. None until it has been called."""

    acts_at_zero = True

    def install(self, patch: Patch, rate: float) -> None:
        # Tracking can cost a function mode. A tested class takes the same path in every pass.
        if self._replaced is None or not patch.has_fixed_path:
            patch.own_dropout.is_tracked, patch.can_be_kept = True, False
        else:
            patch.own_dropout.tracked += self._replaced
        super().install(patch, rate)

    def _change(self, patch: Patch, x: Tensor, rate: float) -> Tensor:
        if self._replaced is None:
            self._replaced = []
        if (latest := patch.own_dropout.latest) is not None:
            patch.own_dropout.latest = None
            source, dropped, own_rate, module = latest
            if x is dropped or self._is_multiple(x, dropped):
                is_off = self.replaces and masks.is_zero(own_rate)
                if module is not None and not (is_off or any(module is m for m in self._replaced)):
                    self._replaced.append(module)
                is_fixed = not (masks.is_changing(rate) or masks.is_changing(own_rate))
                if is_fixed and own_rate == rate and self.drop is masks.dropout:
                    return x
                if x is dropped:
                    x = source
                elif not masks.is_zero(own_rate):
                    x = (source.reshape(x.shape) * _ratio(x, dropped)).to(x.dtype)
        return self.drop(x, rate)

    def _is_multiple(self, x: Tensor, dropped: Tensor) -> bool:
        """Whether only a cast, a reshape or a scaling lies between, as before T5's head.

        The tensors are compared only once, since that waits for the device.
        """
        if x.numel() != dropped.numel():
            return False
        if self._follows_multiple is None and not is_recorded() and x.any():
            with torch.no_grad():
                scaled = dropped.reshape(x.shape).float() * _ratio(x, dropped)
                self._follows_multiple = torch.allclose(x.float(), scaled, rtol=0.02, atol=1e-6)
        return bool(self._follows_multiple)


def _ratio(x: Tensor, base: Tensor) -> Tensor:
    x, base = x.detach().float().flatten(), base.detach().float().flatten()
    return (x * base).sum() / base.square().sum().clamp(min=1e-30)


@dataclass(eq=False)
class AttentionSite(Site):
    """Applies ``drop(weights, rate)`` to an attention module's weights, after the softmax.

    The keys are on the last axis and the queries on the one before.
    """

    drop: Drop = masks.dropout

    def install(self, patch: Patch, rate: float) -> None:
        patch.intercept(self.part.module, attention=True).on_weights.append(
            partial(self._on_weights, rate)
        )

    def _on_weights(self, rate: float, weights: Tensor) -> Tensor:
        self.fired = True
        return self.drop(weights, rate)


@dataclass(eq=False)
class ArgumentSite(Site):
    """Changes the arguments of the model's call, such as its token ids. Override ``rewrite``."""

    def install(self, patch: Patch, rate: float) -> None:
        patch.input_rewrites.append(partial(self.rewrite, rate=rate))

    def rewrite(self, inputs: Inputs, rate: float) -> Inputs:
        """Take the arguments by name, and return those to replace. Change none in place."""
        raise NotImplementedError
