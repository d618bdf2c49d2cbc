"""The result of one forward pass, and distances between two results."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from torchdrop.engine.method import validate
from torchdrop.errors import TorchdropError

CLASSIFICATION, REGRESSION, MULTILABEL = KINDS = ("classification", "regression", "multilabel")
HALF_PRECISION = (torch.float16, torch.bfloat16)
# Stands in for an infinite logit: beyond any real one, and its square is finite in float32.
_FAR = 1e5


def to_float32(x: Tensor) -> Tensor:
    """Half precision as float32, and anything else as it is."""
    return x.float() if x.dtype in HALF_PRECISION else x


@dataclass
class Result:
    """A pass's mean loss and, for objectives that compare outputs, its logits.

    >>> td.Result(F.cross_entropy(logits, y), logits=logits)

    Args:
        loss: A scalar: the mean over the batch, not the sum.
        logits: Classes or targets on the last axis.
        mask: True where a position is labelled, in the shape of ``logits`` less its last axis.
        kind: ``"classification"``, ``"regression"`` or ``"multilabel"``. By default, regression
            for a single output and classification for several.
        attention_mask: For logits at each token: true, or 1, where a position is not padding.
    """

    loss: Tensor
    logits: Tensor | None = None
    mask: Tensor | None = None
    kind: str | None = None
    attention_mask: Tensor | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.loss, Tensor) or self.loss.numel() != 1:
            shape = getattr(self.loss, "shape", None)
            got = type(self.loss).__name__ if shape is None else f"shape {tuple(shape)}"
            raise TorchdropError(
                f"A loss must be a tensor with one element, but got {got}. Return its mean."
            )
        if self.kind is not None and self.kind not in KINDS:
            validate.choice("Result", "kind", self.kind, *KINDS, None)
        if self.mask is not None and self.logits is not None:
            fitting = (self.logits.shape[:-1], self.logits.shape)
            if self.mask.shape not in fitting:
                raise TorchdropError(
                    f"Result: mask has shape {tuple(self.mask.shape)}, but logits of shape "
                    f"{tuple(self.logits.shape)} need {tuple(fitting[0])}."
                )

    def divergence(self, other: Result) -> Tensor:
        """``(KL(self‖other) + KL(other‖self)) / 2``, as a mean over labelled positions.

        For multi-label outputs it is the mean of each label's Bernoulli divergence, and for
        regression the squared error.
        """
        first, second = self._pair(other)
        single = first.ndim < 2 or first.shape[-1] == 1
        kind = self.kind or (REGRESSION if single else CLASSIFICATION)
        if kind == REGRESSION:
            return self._mean((first - second).square())
        if kind == MULTILABEL or single:
            return self._mean((first.sigmoid() - second.sigmoid()) * (first - second)) / 2
        first, second = first.log_softmax(-1), second.log_softmax(-1)
        return self._mean((first.exp() - second.exp()) * (first - second)) * first.shape[-1] / 2

    def squared_error(self, other: Result) -> Tensor:
        """The mean squared difference of the logits, over labelled positions."""
        first, second = self._pair(other)
        return self._mean((first - second).square())

    def _pair(self, other: Result) -> tuple[Tensor, Tensor]:
        if self.logits is None or other.logits is None:
            raise TorchdropError(
                "This objective compares the outputs of two passes, but got no logits. In "
                "handle.loss, return td.Result(loss, logits=logits). Under a trainer that "
                "returns none, such as TRL's with its fused head, use MoReDrop, which needs none."
            )
        if self.logits.shape != other.logits.shape:
            raise TorchdropError(
                f"Two passes gave logits of shapes {tuple(self.logits.shape)} and "
                f"{tuple(other.logits.shape)}. Choose the batch outside handle.loss's function."
            )
        return self._finite(self.logits), self._finite(other.logits)

    def _weights(self, values: Tensor) -> Tensor:
        assert self.mask is not None
        mask = self.mask.to(values.device, torch.bool)
        return mask if mask.shape == values.shape else mask.unsqueeze(-1)

    def _finite(self, logits: Tensor) -> Tensor:
        logits = to_float32(logits).nan_to_num(nan=torch.nan, posinf=_FAR, neginf=-_FAR)
        return logits if self.mask is None else logits.where(self._weights(logits), 0)

    def _mean(self, values: Tensor) -> Tensor:
        """The mean over labelled elements. ``_finite`` made the others 0."""
        if self.mask is None:
            return values.mean()
        weights = self._weights(values)
        return values.sum() / (weights.sum() * (values.numel() // weights.numel())).clamp(min=1)
