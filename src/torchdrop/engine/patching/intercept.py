"""Intercepts the calls that a module makes to torch's functions, while that module runs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchdrop.engine.patching import masks
from torchdrop.engine.recording import is_recorded
from torchdrop.engine.torch_internals import call_past_mode

Change = Callable[[Tensor], Tensor]
ELEMENTWISE_DROPOUTS = (F.dropout, torch.dropout)
DROPOUTS = (
    *ELEMENTWISE_DROPOUTS,
    *(F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout),
)
WITHOUT_FUSED_DROPOUT = ("cpu", "mps")
"""The devices whose fused attention is left for dropout, or refuses it without gradients."""
_SOFTMAXES = (F.softmax, torch.softmax, Tensor.softmax)
_PRODUCTS = (torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.bmm, torch.einsum)
_SDPA_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


def sdpa_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call to ``F.scaled_dot_product_attention``, by name."""
    # Not zip, whose strict= the compiler of torch 2.8 cannot trace.
    return {_SDPA_ARGUMENTS[i]: value for i, value in enumerate(args)} | kwargs


def _changed(x: Tensor, changes: Sequence[Change]) -> Tensor:
    for change in changes:
        x = change(x)
    return x


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    on_weights: Sequence[Change] = (),
) -> Tensor:
    """``F.scaled_dot_product_attention`` with a fast mask, and with its weights exposed.

    With dropout, torch's CPU version leaves its fused kernel and takes these same steps.
    """
    if enable_gqa:
        key, value = (x.repeat_interleave(query.size(-3) // x.size(-3), -3) for x in (key, value))
    scores = (query * (query.size(-1) ** -0.5 if scale is None else scale)) @ key.mT
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    blind = None
    if attn_mask is not None:
        if attn_mask.dtype == torch.bool:
            attn_mask = torch.where(attn_mask, 0.0, -math.inf)
        # A query that may see no key gives zeros, as in torch, and not NaN.
        blind = attn_mask.isneginf().all(-1, keepdim=True)
        scores += attn_mask.masked_fill(blind, 0).to(scores.dtype)
    output = _changed(masks.dropout(scores.softmax(-1), dropout_p), on_weights) @ value
    # Asking whether any query is blind would wait for another device, or break a compiled graph.
    if blind is None or (masks.has_fast_path(blind) and not blind.any()):
        return output
    return output.masked_fill(blind, 0)


class OwnDropout:
    """Runs the model's own element-wise dropout in one pass, so that sites can replace it."""

    def __init__(self, enabled: bool, replaces_kernels: bool) -> None:
        self.enabled = enabled
        self.replaces_kernels = replaces_kernels
        """Whether the device's own dropout is slow, as on a CPU, or missing, as on MPS."""
        self.is_scheduled = False
        """Whether the rates change between steps, for which torch's kernels would recompile."""
        self.is_tracked = False
        """Whether a site may replace any dropout of the model."""
        self.tracked: list[nn.Module] = []
        """Otherwise, the modules whose dropout a site replaces."""
        self.latest: tuple[Tensor, Tensor, float, nn.Module | None] | None = None
        """The input, output, rate and module of the latest call that was tracked."""
        self.replaced_shape: torch.Size | None = None
        """The shape of attention weights that a site has dropped, and the model must not."""
        self.observer: Callable[[Any, Any, Any], Interception | None] | None = None
        """Sees each functional dropout in a first pass, and may name its interception."""

    def apply(
        self, x: Tensor, p: float, inplace: bool = False, module: nn.Module | None = None
    ) -> Tensor:
        if self.replaced_shape is not None:
            shape, self.replaced_shape = self.replaced_shape, None
            regrouped = x.shape[-1] == shape[-1] and x.numel() == shape.numel()
            if regrouped or x.shape[:-1] == shape[:-1]:
                return x
        inplace = inplace and not masks.is_zero(p)
        source = x.clone() if inplace else x
        output = masks.dropout(source, p)
        if inplace:
            output = x.copy_(output)
        if self.is_tracked or self.tracked:
            self.latest = (source, output, p, module)
        return output

    def run_module(self, module: Any, _forward: Any, input: Tensor) -> Tensor:
        """Stands in for the ``forward`` of an ``nn.Dropout``."""
        return self.apply(input, module.p if module.training else 0.0, module.inplace, module)


class Mode(TorchFunctionMode):
    """Hands torch's calls to a module's current interception.

    It outlives the pass, because torch.compile compiles anew for each mode object that it meets.
    """

    interception: Interception | None = None
    """None while the patch is suspended."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if self.interception is None:
            return func(*args, **(kwargs or {}))
        return self.interception.handle(func, types, args, kwargs or {})


class Interception:
    """What one pass changes among the torch functions that one module calls.

    Attributes:
        methods: The module's methods in which it acts.
        rate: If set, replaces the rate of each ``F.dropout``.
        attention_rate: If set, returns the dropout rate of the attention weights, in place of the
            model's own.
        on_weights: Functions that change the attention weights, after the softmax.
        on_heads: Functions that change a tensor with an axis of heads: the weights, or under a
            fused kernel its output. They leave that kernel in use.
        on_linear: Functions that change the result of each ``F.linear``, given it and the weight.
    """

    def __init__(self, dropout: OwnDropout, module: nn.Module, mode: Mode) -> None:
        self.mode = mode
        self.methods: list[str] = []
        self.attends = self.ignores_mode = False
        self.rate: float | None = None
        self.attention_rate: Callable[[], float] | None = None
        self.on_weights: list[Change] = []
        self.on_heads: list[Change] = []
        self.on_linear: list[Callable[[Tensor, Tensor], Tensor]] = []
        self._dropout = dropout
        self._module = module

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        changes = self.attention_rate or self.on_weights or self.on_heads or self.on_linear
        dropout = self._dropout
        speeds_up = dropout.is_scheduled if is_recorded() else dropout.replaces_kernels
        is_tracked = dropout.is_tracked or any(module is self._module for module in dropout.tracked)
        if not (changes or self.rate is not None or is_tracked or speeds_up):
            return function(*args, **kwargs)
        with self.mode:
            return function(*args, **kwargs)

    def run_checkpoint(
        self, checkpoint: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Intercept inside a checkpoint, so that its recomputation is intercepted too."""
        return checkpoint(lambda *a, **k: self.run(function, *a, **k), *args, **kwargs)

    def handle(self, func: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func in DROPOUTS:
            observer = None if torch.compiler.is_compiling() else self._dropout.observer
            owner = observer(func, args, kwargs) if observer else None
            return (owner or self).call_dropout(func, args, kwargs)
        if not self.attends:
            return func(*args, **kwargs)
        if func is F.scaled_dot_product_attention:
            return self._attention(sdpa_arguments(args, kwargs))
        if func is F.multi_head_attention_forward:
            # A mode is off while it handles a call, and the calls inside this one matter.
            with self.mode:
                return call_past_mode(func, types, args, kwargs)
        result = func(*args, **kwargs)
        if func in _SOFTMAXES and result.ndim > 2:
            return self._weights(result)
        if func in _PRODUCTS:
            self._dropout.replaced_shape = None
        elif func is F.linear:
            for change in self.on_linear:
                result = change(result, args[1] if len(args) > 1 else kwargs["weight"])
        return result

    def call_dropout(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        if func in ELEMENTWISE_DROPOUTS:
            return self._elementwise(*args, **kwargs)
        return func(*args, **kwargs) if self._dropout.enabled else args[0]

    def _elementwise(
        self,
        input: Tensor,
        p: float = 0.5,
        training: bool = True,
        inplace: bool = False,
        train: bool = True,
    ) -> Tensor:
        rate = p if self.rate is None else self.rate
        is_on = (training and train) or self.ignores_mode
        return self._dropout.apply(input, rate if is_on else 0.0, inplace, self._module)

    def _attention(self, call: dict[str, Any]) -> Tensor:
        if self.attention_rate is not None:
            call["dropout_p"] = self.attention_rate()
        elif self.rate is not None and "dropout_p" in call:
            call["dropout_p"] = self.rate if self._module.training else 0.0
        query, rate = call["query"], call.get("dropout_p", 0)
        lacks_kernel = query.device.type in WITHOUT_FUSED_DROPOUT and masks.is_plain(query)
        if self.on_weights or (
            not masks.is_zero(rate) and (lacks_kernel or masks.is_changing(rate))
        ):
            output = attend(**call, on_weights=self.on_weights)
        else:
            output = F.scaled_dot_product_attention(**call)
        return _changed(output, self.on_heads)

    def _weights(self, weights: Tensor) -> Tensor:
        if self.attention_rate is not None:
            weights = masks.dropout(weights, self.attention_rate())
            self._dropout.replaced_shape = weights.shape
        return _changed(weights, self.on_weights + self.on_heads)
