"""The result of one forward pass, and distances between two results."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from torchdrop.engine.method import distances, validate
from torchdrop.errors import TorchdropError

CLASSIFICATION, REGRESSION, MULTILABEL = KINDS = ("classification", "regression", "multilabel")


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
        first, second = self._logits_with(other)
        if self._kind == CLASSIFICATION:
            return self._mean_of_rows(distances.BOTH_KLS, first, second) / 2
        if self._kind == REGRESSION:
            return self.squared_error(other)
        first, second = self._finite(first), self._finite(second)
        return self._mean((first.sigmoid() - second.sigmoid()) * (first - second)) / 2

    def kl(self, other: Result) -> Tensor:
        """``KL(self‖other)``, with the same mean and the same kinds of task as ``divergence``."""
        first, second = self._logits_with(other)
        if self._kind == CLASSIFICATION:
            return self._mean_of_rows(distances.KL, first, second)
        if self._kind == REGRESSION:
            return self.squared_error(other)
        first, second = self._finite(first), self._finite(second)
        return self._mean(
            first.sigmoid() * (first - second) + F.softplus(second) - F.softplus(first)
        )

    def squared_error(self, other: Result) -> Tensor:
        """The mean squared difference of the logits, over labelled positions."""
        first, second = self._logits_with(other)
        if first.ndim > 1 and not self._masks_elements:
            return self._mean_of_rows(distances.SQUARED_ERROR, first, second)
        return self._mean((self._finite(first) - self._finite(second)).square())

    @property
    def _kind(self) -> str:
        assert self.logits is not None
        if self.logits.ndim < 2 or self.logits.shape[-1] == 1:
            return MULTILABEL if self.kind in (CLASSIFICATION, MULTILABEL) else REGRESSION
        return self.kind or CLASSIFICATION

    @property
    def _masks_elements(self) -> bool:
        return self.mask is not None and self.mask.shape == getattr(self.logits, "shape", None)

    def _logits_with(self, other: Result) -> tuple[Tensor, Tensor]:
        if self.logits is None or other.logits is None:
            raise TorchdropError(
                "This objective compares the outputs of two passes, but got no logits. In "
                "handle.loss, return td.Result(loss, logits=logits). Where there are none to "
                "give, as in a sentence-transformers loss that caches gradients, use MoReDrop."
            )
        if self.logits.shape != other.logits.shape:
            raise TorchdropError(
                f"Two passes gave logits of shapes {tuple(self.logits.shape)} and "
                f"{tuple(other.logits.shape)}. Choose the batch outside handle.loss's function."
            )
        return self.logits, other.logits

    def _mean_of_rows(self, distance: distances.Distance, first: Tensor, second: Tensor) -> Tensor:
        if self.mask is None:
            return distances.total(distance, first, second, None) / first.shape[:-1].numel()
        mask = self.mask.to(first.device, torch.bool)
        if self._masks_elements:  # the classes that are left out count as equal logits
            total = distances.total(distance, self._finite(first), self._finite(second), None)
            return total * first.shape[-1] / mask.sum().clamp(min=1)
        return distances.total(distance, first, second, mask) / mask.sum().clamp(min=1)

    def _weights(self, values: Tensor) -> Tensor:
        assert self.mask is not None
        mask = self.mask.to(values.device, torch.bool)
        return mask if self._masks_elements else mask.unsqueeze(-1)

    def _finite(self, logits: Tensor) -> Tensor:
        return distances.finite(logits, None if self.mask is None else self._weights(logits))

    def _mean(self, values: Tensor) -> Tensor:
        """The mean over labelled elements. ``_finite`` made the others 0."""
        if self.mask is None:
            return values.mean()
        weights = self._weights(values)
        return values.sum() / (weights.sum() * (values.numel() // weights.numel())).clamp(min=1)
