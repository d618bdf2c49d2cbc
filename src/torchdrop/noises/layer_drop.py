"""LayerDrop (Fan et al., 2020), UniDrop's structure dropout."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchdrop.engine import randomness
from torchdrop.engine.anatomy import Anatomy
from torchdrop.engine.anatomy.parts import Part
from torchdrop.engine.autograd import uncompiled, without_graph
from torchdrop.engine.method.noise import Noise
from torchdrop.engine.method.rates import Rate
from torchdrop.engine.method.sites import Site
from torchdrop.engine.stage import Assignments, Stage
from torchdrop.engine.trees import is_cache, main_input, map_output, tensors_in, with_input
from torchdrop.engine.watch import warn
from torchdrop.errors import TorchdropError

_RECORDINGS = ("output_attentions", "output_router_logits")


class _Bypass(torch.autograd.Function):
    """The identity, with zero gradients for all else that a skipped layer would have used.

    Without them DDP and FSDP wait for ever: for the layer's parameters, and for the whole encoder
    when every layer of a decoder is skipped.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, *unused: Tensor) -> Tensor:
        ctx.unused = [(x.shape, x.dtype, x.device) for x in unused]
        return hidden.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        zeros = (torch.zeros(shape, dtype=dtype, device=at) for shape, dtype, at in ctx.unused)
        return grad, *zeros


@dataclass(frozen=True)
class _Returns:
    """How a layer's output is made up, as one real call showed."""

    same_shape: bool
    container: type | None = None
    extras: tuple[int | str | None, ...] | None = ()
    """For each item after the first, the argument that it hands on, or None for a blank.

    None in all if the layer makes something that later layers may need.
    """


class _LayerSite(Site):
    _returns: _Returns | None = None

    def install(self, stage: Stage, rate: float) -> None:
        super().install(stage, rate)
        # A skipped layer fills no cache, so none is built unless the caller asks for one.
        for part in self.part.ancestors():
            config = getattr(vars(part.module).get("config"), "__dict__", {})
            if config.get("use_cache"):
                stage.assign(config, "use_cache", False)

    def call(self, stage: Stage, rate: float, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        skip = self._toss(rate)
        if not skip and self._returns is not None:
            return forward(*args, **kwargs)
        is_first = self._returns is None
        output = self._unusual(stage, skip, forward, args, kwargs)
        if is_first:
            self._refuse_branches(stage, args, kwargs, output)
        return output

    @uncompiled
    def _refuse_branches(self, stage: Stage, args: Any, kwargs: Any, output: Any) -> None:
        """Under ``x = x + block(x)``, a skipped block that returns its input would double it."""
        found = main_input(args, kwargs)
        if found is None or self._returns is None or not self._returns.same_shape:
            return
        hidden = found[1].detach()
        path, summed = stage.notes.pop("layer", ("", hidden[:0]))
        if summed.shape == hidden.shape and summed.any() and summed.equal(hidden.to(summed)):
            raise TorchdropError(
                f"LayerDrop cannot skip {path!r}: the model adds its output to its input, so it "
                "is a branch and not a whole layer. Use DropPath(target=...) on such modules."
            )
        stage.notes["layer"] = (self.path, hidden + next(tensors_in(output)).detach())

    @uncompiled  # or a compiled step would keep its first coin for ever
    def _toss(self, rate: float) -> bool:
        return bool(torch.rand((), device="cpu", dtype=torch.float32) < rate)

    @uncompiled
    def _unusual(self, stage: Stage, skip: bool, forward: Any, args: Any, kwargs: Any) -> Any:
        """A call that is skipped, or the first."""
        found = main_input(args, kwargs)
        if found is None:
            return forward(*args, **kwargs)
        self.fired = True
        key, hidden = found
        observed = self._is_observed(stage, args, kwargs)
        if self._returns is None and skip and not observed:
            self._rehearse(stage, forward, *with_input(args, kwargs, key, hidden.clone()))
        returns = self._returns
        if skip and not observed and returns and returns.same_shape and returns.extras is not None:
            arguments = dict(enumerate(args)) | kwargs
            extras = [
                None if source is None else arguments.get(source) for source in returns.extras
            ]
            kept = self._bypass(hidden, args, kwargs)
            return kept if returns.container is None else returns.container([kept, *extras])
        kept = self._bypass(hidden, args, kwargs) if skip else hidden
        output = forward(*args, **kwargs)
        returns = self._returns or self._learn(output, args, kwargs)
        return map_output(lambda _: kept, output) if skip and returns.same_shape else output

    def _bypass(self, hidden: Tensor, args: Any, kwargs: Any) -> Tensor:
        inputs = [x for x in tensors_in([args, kwargs]) if x is not hidden and x.ndim]
        unused = [*self.part.module.parameters(), *inputs]
        return _Bypass.apply(hidden, *(x for x in unused if x.requires_grad))

    def _is_observed(self, stage: Stage, args: Any, kwargs: Any) -> bool:
        """Whether the layer must run even when skipped, to fill a cache or a list of outputs."""
        if any(is_cache(value) or type(value) is dict for value in (*args, *kwargs.values())):
            return True
        configs = [vars(part.module).get("config") for part in self.part.ancestors()]
        return any(
            kwargs.get(name) or stage.inputs.get(name) or any(getattr(c, name, 0) for c in configs)
            for name in _RECORDINGS
        )

    def _rehearse(self, stage: Stage, forward: Any, args: Any, kwargs: Any) -> None:
        """Learn what the layer returns, leaving no trace for a checkpoint or a resume."""
        frozen = Assignments()
        frozen.freeze_statistics(stage.norms)
        try:
            with without_graph(), randomness.forked(self.part.module):
                self._learn(forward(*args, **kwargs), args, kwargs)
        finally:
            frozen.undo()

    def _learn(self, output: Any, args: Any, kwargs: Any) -> _Returns:
        container = type(output) if type(output) in (tuple, list) else None
        first, *rest = output if container else [output]
        found = main_input(args, kwargs)
        same_shape = (
            isinstance(first, Tensor) and found is not None and first.shape == found[1].shape
        )
        if not same_shape:
            warn(
                f"LayerDrop will never skip {self.path!r}: its output does not have the shape of "
                "its input. Leave it out with exclude= to accept that."
            )
        sources = {id(value): key for key, value in [*enumerate(args), *kwargs.items()]}
        # Four axes mean attention weights, which no one asked for, unless they are a shared bias.
        signature = inspect.signature(type(self.part.module).forward)
        takes_bias = any("bias" in name for name in signature.parameters)
        made = [item for item in rest if item is not None and id(item) not in sources]
        needed = any(takes_bias or getattr(item, "ndim", 0) != 4 for item in made)
        extras = tuple(None if item is None else sources.get(id(item)) for item in rest)
        self._returns = _Returns(same_shape, container, None if needed else extras)
        return self._returns


@dataclass(frozen=True)
class LayerDrop(Noise):
    """Skip each layer for the whole batch with probability ``p``, and do not compute it.

    >>> handle = td.apply(model, td.LayerDrop(0.1))

    A layer that others depend on, for a position bias or a change of shape, is never skipped.
    """

    p: Rate = 0.1

    _needs = "stack of layers that can be skipped"

    def _find(self, anatomy: Anatomy) -> list[Site]:
        layers = [layer.part for layer in anatomy.layers if not layer.is_essential]
        return [site for part in layers for site in self._site(anatomy, part)]

    def _at(self, anatomy: Anatomy, part: Part) -> list[Site]:
        essential = any(layer.part is part for layer in anatomy.layers)
        return [] if essential else self._site(anatomy, part)

    def _site(self, anatomy: Anatomy, part: Part) -> list[Site]:
        above = set(part.ancestors())
        own = [knob for knob in anatomy.own.layer_drops if knob.part in above]
        return [_LayerSite("layer", part, self.p, silences=tuple(own))]
