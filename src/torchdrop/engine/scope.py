"""Reaching the calls that a module makes to torch's functions, while that module runs."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, redispatch_function

from torchdrop.engine import masks

if TYPE_CHECKING:
    from torchdrop.engine.stage import Stage

_DROPOUTS = (F.dropout, torch.dropout)
_OTHER_DROPOUTS = (F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout)
_SOFTMAXES = (F.softmax, torch.softmax, Tensor.softmax)
_PRODUCTS = (torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.bmm, torch.einsum)
_SDPA_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """``F.scaled_dot_product_attention`` with a fast mask.

    With dropout, torch's CPU version leaves its fused kernel and takes these same steps.
    """
    if enable_gqa:
        key, value = (x.repeat_interleave(query.size(-3) // x.size(-3), -3) for x in (key, value))
    scores = (query * (query.size(-1) ** -0.5 if scale is None else scale)) @ key.mT
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if attn_mask is None:
        return masks.dropout(scores.softmax(-1), dropout_p) @ value
    if attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -math.inf)
    # A query that may see no key gives zeros, as in torch, and not NaN.
    blind = attn_mask.isneginf().all(-1, keepdim=True)
    scores += attn_mask.masked_fill(blind, 0).to(scores.dtype)
    output = masks.dropout(scores.softmax(-1), dropout_p) @ value
    return output.masked_fill(blind, 0) if blind.any() else output


class Mode(TorchFunctionMode):
    """Hands calls to a module's current scope.

    It outlives the pass, because torch.compile compiles anew for each mode object that it meets.
    """

    scope: Scope

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return self.scope.handle(func, types, args, kwargs or {})


class Scope:
    """What one pass changes inside one module. Noises fill in the attributes."""

    def __init__(self, stage: Stage, module: nn.Module, mode: Mode) -> None:
        self.mode = mode
        self.stage = stage
        self.module = module
        self.attends = False
        self.rate: float | None = None
        """Replaces the rate of each functional dropout."""
        self.attention_rate: Callable[[], float] | None = None
        """Gives the dropout rate of the attention weights, in place of the model's own."""
        self.on_heads: Callable[[Tensor], Tensor] | None = None
        """Changes a tensor that has an axis of heads: the weights, or what they gather."""
        self.on_linear: Callable[[Tensor, Tensor], Tensor] | None = None
        """Changes the result of each ``F.linear``, given that result and the weight."""

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        changes = self.attention_rate or self.on_heads or self.on_linear or self.rate is not None
        if not (changes or self.stage.tracks_dropout or self._speeds_up()):
            return function(*args, **kwargs)
        with self.mode:
            return function(*args, **kwargs)

    def run_checkpoint(
        self, checkpoint: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Put the scope inside a checkpoint, so that the recomputation has it too."""
        return checkpoint(lambda *a, **k: self.run(function, *a, **k), *args, **kwargs)

    def _speeds_up(self) -> bool:
        return self.stage.on_cpu and not torch.compiler.is_compiling()

    def handle(self, func: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func in _DROPOUTS:
            return self._dropout(*args, **kwargs)
        if func in _OTHER_DROPOUTS and not self.stage.noisy:
            return args[0]
        if not self.attends:
            return func(*args, **kwargs)
        if func is F.scaled_dot_product_attention:
            return self._attention(dict(zip(_SDPA_ARGUMENTS, args, strict=False)) | kwargs)
        if func is F.multi_head_attention_forward:
            with (
                self.mode
            ):  # a mode is off while it handles a call, and the inner calls matter here
                return redispatch_function(func, types, args, kwargs)
        result = func(*args, **kwargs)
        if func in _SOFTMAXES and result.ndim > 2:
            return self._weights(result)
        if func in _PRODUCTS:
            self.stage.dropped_weights = None
        elif func is F.linear and self.on_linear is not None:
            return self.on_linear(result, args[1] if len(args) > 1 else kwargs["weight"])
        return result

    def _dropout(
        self,
        input: Tensor,
        p: float = 0.5,
        training: bool = True,
        inplace: bool = False,
        train: bool = True,
    ) -> Tensor:
        rate = p if self.rate is None else self.rate
        return self.stage.own_dropout(input, rate if training and train else 0.0, inplace)

    def _attention(self, call: dict[str, Any]) -> Tensor:
        if self.attention_rate is not None:
            call["dropout_p"] = self.attention_rate()
        elif self.rate is not None and "dropout_p" in call:
            call["dropout_p"] = self.rate if self.module.training else 0.0
        fast = call.get("dropout_p", 0) > 0 and masks.has_fast_path(call["query"])
        output = attend(**call) if fast else F.scaled_dot_product_attention(**call)
        return output if self.on_heads is None else self.on_heads(output)

    def _weights(self, weights: Tensor) -> Tensor:
        if self.attention_rate is not None:
            weights = masks.dropout(weights, self.attention_rate())
            self.stage.dropped_weights = weights.shape
        return weights if self.on_heads is None else self.on_heads(weights)
