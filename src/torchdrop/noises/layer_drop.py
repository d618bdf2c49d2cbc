"""LayerDrop (Fan et al., 2020), UniDrop's structure dropout."""

from __future__ import annotations

import inspect
import warnings
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torchdrop.extend import (
    ModelView,
    Noise,
    Part,
    Patch,
    Rate,
    Site,
    TorchdropError,
    TorchdropWarning,
    is_recorded,
    masks,
    refuse_recording,
    tensors,
    uncompiled,
)

_COLLECTED_OUTPUTS = ("output_attentions", "output_router_logits")


class _Bypass(torch.autograd.Function):
    """The identity, with zero gradients for all else that a skipped layer would have used.

    Without them DDP and FSDP wait for ever: for the layer's parameters, and for the whole encoder
    when every layer of a decoder is skipped.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(hidden: Tensor, *unused: Tensor) -> Tensor:
        return hidden.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.unused = [(x.shape, x.dtype, x.device) for x in inputs[1:]]

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Tensor) -> Tensor:
        return tangent.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        zeros = (torch.zeros(shape, dtype=dtype, device=at) for shape, dtype, at in ctx.unused)
        return grad, *zeros


@dataclass(frozen=True)
class _OutputForm:
    """How a layer's output is made up, as one real call showed."""

    same_shape: bool
    container: type | None = None
    extras: tuple[int | str | None, ...] | None = ()
    """For each item after the first, the argument that it hands on, or None for a blank.

    None in all if the layer makes something that later layers may need.
    """


def _is_same(output: Any, argument: Any) -> bool:
    """A re-entrant checkpoint hands an argument on as another tensor on the same memory."""
    if isinstance(output, Tensor) and isinstance(argument, Tensor) and output is not argument:
        return output.device == argument.device and output.is_set_to(argument)
    return output is argument


@dataclass(eq=False)
class _LayerSite(Site):
    def __post_init__(self) -> None:
        self._may_be_a_branch = any(p.is_own_code for p in (self.part, *self.part.ancestors()))
        configs = (vars(part.module).get("config") for part in self.part.ancestors())
        self._configs = list(
            {id(config): config for config in configs if config is not None}.values()
        )
        inside = [part.module for part in self.part.walk()]
        self._norms = [m for m in inside if getattr(m, "running_mean", None) is not None]

    _form: _OutputForm | None = field(default=None, init=False)
    _keeps_values = False
    """Whether a call stores a tensor, which would be an earlier step's if the layer did not run."""

    def _stored(self) -> dict[int, Tensor]:
        own = (vars(part.module).values() for part in self.part.walk() if part.is_own_code)
        return {id(x): x for values in own for x in values if isinstance(x, Tensor)}

    def prepare(self, patch: Patch) -> None:
        # A skipped layer fills no cache, so none is built unless the caller asks for one. Dense
        # passes do the same, since transformers tells packed examples apart only without a cache.
        for config in self._configs:
            if "use_cache" in getattr(config, "__dict__", {}):
                patch.set(config, "use_cache", False)

    def call(self, patch: Patch, rate: float, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_recorded():
            if self._form is not None or not self._may_be_a_branch:
                return self._select(rate, forward, args, kwargs)
            refuse_recording(
                f"LayerDrop has not yet seen {self.path!r} run. "
                "Take an eager step at a rate above 0."
            )
        skip = torch.rand((), device="cpu", dtype=torch.float32).item() < rate
        if not skip and self._form is not None:
            return forward(*args, **kwargs)
        is_first = self._form is None
        output = self._skip_or_learn(patch, skip, forward, args, kwargs)
        if is_first:
            self._refuse_branches(patch, args, kwargs, output)
        return output

    def _select(self, rate: float, forward: Any, args: Any, kwargs: Any) -> Any:
        """A graph cannot leave a layer out, so it computes the layer and then chooses."""
        found = tensors.main_input(args, kwargs)
        if found is None or (self._form is not None and not self._form.same_shape):
            return forward(*args, **kwargs)
        self.fired, hidden = True, found[1]
        skip = masks.bernoulli((), rate, hidden.device)
        # The layer may write to its input, and BatchNorm must not learn from a skipped call.
        kept, norms = hidden.clone(), [norm for norm in self._norms if norm.training]
        before = [(norm, *named) for norm in norms for named in norm.named_buffers(recurse=False)]
        try:
            for norm, name, buffer in before:
                setattr(norm, name, buffer.clone())
            output = forward(*args, **kwargs)
            for norm, name, buffer in before:
                buffer.copy_(buffer.where(skip, getattr(norm, name)))
        finally:
            for norm, name, buffer in before:
                setattr(norm, name, buffer)
        return tensors.map_output(
            lambda x: torch.where(skip, kept, x) if x.shape == kept.shape else x, output
        )

    @uncompiled
    def _refuse_branches(self, patch: Patch, args: Any, kwargs: Any, output: Any) -> None:
        """Under ``x = x + block(x)``, a skipped block that returns its input would double it."""
        found = tensors.main_input(args, kwargs)
        if found is None or self._form is None or not self._form.same_shape:
            return
        hidden = found[1].detach()
        path, summed = patch.notes.pop("layer", ("", hidden[:0]))
        if summed.shape == hidden.shape and summed.any() and summed.equal(hidden.to(summed)):
            raise TorchdropError(
                f"LayerDrop cannot skip {path!r}: the model adds its output to its input, so it "
                "is a branch and not a whole layer. Use DropPath(target=...) on such modules."
            )
        result = tensors.tensors_in(output)[0].detach()
        patch.notes["layer"] = (self.path, hidden.to(result.device) + result)

    @uncompiled
    def _skip_or_learn(self, patch: Patch, skip: bool, forward: Any, args: Any, kwargs: Any) -> Any:
        """Handle a call that is skipped, or the first, which shows what the layer returns."""
        found = tensors.main_input(args, kwargs)
        if found is None:
            return forward(*args, **kwargs)
        self.fired = True
        key, hidden = found
        observed = self._is_observed(patch, args, kwargs)
        stored = self._stored() if self._form is None else None
        if self._form is None and skip and not observed:
            trial_args, trial_kwargs = tensors.with_input(args, kwargs, key, hidden.clone())
            with patch.dry_run(self.part.module):  # only to learn what the layer returns
                self._learn(forward(*trial_args, **trial_kwargs), trial_args, trial_kwargs)
                observed = self._keeps_values = bool(self._stored().keys() - (stored or {}).keys())
        form = self._form
        if skip and not observed and form and form.same_shape and form.extras is not None:
            arguments = dict(enumerate(args)) | kwargs
            extras = [None if source is None else arguments.get(source) for source in form.extras]
            kept = self._bypass(hidden, args, kwargs)
            return kept if form.container is None else form.container([kept, *extras])
        kept = self._bypass(hidden, args, kwargs) if skip else hidden
        output = forward(*args, **kwargs)
        if stored is not None:
            self._keeps_values = bool(self._stored().keys() - stored.keys())
        form = self._form or self._learn(output, args, kwargs)
        return tensors.map_output(lambda _: kept, output) if skip and form.same_shape else output

    def _bypass(self, hidden: Tensor, args: Any, kwargs: Any) -> Tensor:
        inputs = [x for x in tensors.tensors_in([args, kwargs]) if x is not hidden and x.ndim]
        unused = [*self.part.module.parameters(), *inputs]
        return _Bypass.apply(hidden, *(x for x in unused if x.requires_grad))

    def _is_observed(self, patch: Patch, args: Any, kwargs: Any) -> bool:
        """Whether the layer must run even when skipped, to fill a cache or other outputs."""
        if self._keeps_values or any(
            tensors.is_cache(value) or type(value) is dict for value in (*args, *kwargs.values())
        ):
            return True
        return any(
            kwargs.get(name)
            or patch.inputs.get(name)
            or any(getattr(c, name, 0) for c in self._configs)
            for name in _COLLECTED_OUTPUTS
        )

    def _learn(self, output: Any, args: Any, kwargs: Any) -> _OutputForm:
        container = type(output) if type(output) in (tuple, list) else None
        first, *rest = output if container else [output]
        found = tensors.main_input(args, kwargs)
        same_shape = (
            isinstance(first, Tensor) and found is not None and first.shape == found[1].shape
        )
        if not same_shape:
            warnings.warn(
                f"LayerDrop will never skip {self.path!r}: its output does not have the shape of "
                "its input. Leave it out with exclude= to accept that.",
                TorchdropWarning,
                stacklevel=2,
            )
        given = [*enumerate(args), *kwargs.items()]
        sources = {id(item): key for item in rest for key, value in given if _is_same(item, value)}
        # Four axes mean attention weights, which no one asked for, unless they are a shared bias.
        signature = inspect.signature(type(self.part.module).forward)
        takes_bias = any("bias" in name for name in signature.parameters)
        made = [item for item in rest if item is not None and id(item) not in sources]
        needed = any(takes_bias or getattr(item, "ndim", 0) != 4 for item in made)
        extras = tuple(None if item is None else sources.get(id(item)) for item in rest)
        self._form = _OutputForm(same_shape, container, None if needed else extras)
        return self._form


@dataclass(frozen=True)
class LayerDrop(Noise):
    """Skip each layer for the whole batch with probability ``p``, and do not compute it.

    >>> handle = td.apply(model, td.LayerDrop(0.1))

    A layer that others depend on, for a position bias or a change of shape, is never skipped.
    """

    p: Rate = 0.1

    looks_for = "stack of layers that can be skipped"

    def find_sites(self, model: ModelView) -> list[Site]:
        layers = [layer.part for layer in model.layers if not layer.is_essential]
        return [site for part in layers for site in self._site(model, part)]

    def sites_at(self, model: ModelView, part: Part) -> list[Site]:
        essential = any(layer.part is part for layer in model.layers)
        return [] if essential else self._site(model, part)

    def _site(self, model: ModelView, part: Part) -> list[Site]:
        above = set(part.ancestors())
        own = [rate for rate in model.rates if rate.is_layer_drop and rate.part in above]
        return [_LayerSite("layer", part, self.p, replaces=tuple(own))]
