"""What the sub-models predict: Monte Carlo dropout, and their shift from the dense model."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchdrop.diagnostics.evaluating import call_on, evaluating
from torchdrop.engine.handle import Handle
from torchdrop.engine.loss.labels import PROBLEM_TYPES, classes_last
from torchdrop.engine.loss.outputs import logits_of
from torchdrop.engine.method import validate
from torchdrop.engine.method.distances import to_float32
from torchdrop.engine.method.result import CLASSIFICATION, KINDS, MULTILABEL, REGRESSION
from torchdrop.engine.patching import randomness
from torchdrop.errors import NothingDropsError, TorchdropError, warn

_ROUNDING = 0.005
"""bfloat16 keeps 8 bits of each probability."""
_FEWEST_TO_TELL = 8


@dataclass(frozen=True)
class Prediction:
    """``mean`` and ``std`` have the logits' shape, and ``entropy`` that less the classes."""

    mean: Tensor
    std: Tensor
    entropy: Tensor


def _logits(model: nn.Module, batch: Any) -> Tensor:
    output = call_on(model, batch)
    logits = logits_of(output)
    if logits is None:
        raise TorchdropError(
            f"{type(model).__name__} returned a {type(output).__name__} without logits. To sample "
            "another output, call the model yourself inside `with handle.noisy():`."
        )
    return to_float32(logits)


def _has_noise(handle: Handle) -> bool:
    return bool(handle.sites) or handle._state.placement().view.own_noise.is_active


def _sums_to_one(values: Tensor, axis: int) -> bool:
    is_whole = ((values.sum(axis) - 1).abs() < _ROUNDING).all()
    return values.shape[axis] > 1 and bool(is_whole and (values >= 0).all())


class _Sigmoids(TorchFunctionMode):
    """Keeps the latest result of a sigmoid, whether a module or a function computed it."""

    last: tuple[Tensor, ...] = ()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "").rstrip("_") in ("sigmoid", "special_expit"):
            self.last = (result,)
        return result


def _are_probabilities(model: nn.Module, batch: Any, values: Tensor, kind: str) -> bool:
    """Whether the model has applied a softmax or a sigmoid itself, as many do in eval mode."""
    if kind == CLASSIFICATION:
        if values.ndim == 3 and _sums_to_one(values, 1) and not _sums_to_one(values, -1):
            raise TorchdropError(
                f"{type(model).__name__} returns probabilities along the second of three axes, and "
                "mc_predict takes the last for the classes. Pass kind='regression' for their mean "
                "and spread."
            )
        return _sums_to_one(values, -1)
    if not ((values >= 0) & (values <= 1)).all():
        return False
    with _Sigmoids() as sigmoids, randomness.forked(model):
        logits = _logits(model, batch).flatten()
    if any(
        x.numel() == len(logits) and to_float32(x).flatten().equal(logits) for x in sigmoids.last
    ):
        return True
    if values.numel() >= _FEWEST_TO_TELL:
        warn(
            f"Every output of {type(model).__name__} is between 0 and 1, and mc_predict takes them "
            "for logits. If they are probabilities, pass kind='regression'."
        )
    return False


def _sampled(model: nn.Module, handle: Handle, batch: Any, samples: int) -> Iterator[Tensor]:
    for _ in range(samples):
        with handle.noisy():
            before = randomness.states(model)
            logits = _logits(model, batch)
            drew = randomness.drew_since(model, before)
        if not drew and not (_has_noise(handle) and randomness.may_draw_unseen(model)):
            raise NothingDropsError(
                f"Nothing drops in {type(model).__name__}, so all samples would be the same. Add "
                "the noise that it was trained with, as in td.apply(model, td.Dropout(0.1))."
            )
        yield logits


def mc_predict(
    model: nn.Module, batch: Any, samples: int = 20, *, kind: str | None = None
) -> Prediction:
    """Monte Carlo dropout: the mean, spread and entropy of predictions over sub-models.

    >>> uncertainty = td.mc_predict(model, batch).entropy

    Only the noise is on: the applied methods and the model's own. Predictions are probabilities,
    or the outputs themselves for regression. The entropy, in nats, is that of the mean prediction,
    or for regression that of a normal distribution with the measured spread. Outputs that a final
    softmax or sigmoid has made probabilities already are left as they are.

    Args:
        batch: A dict of keyword arguments, a tuple of positional ones, or a tensor.
        samples: How many sub-models to draw.
        kind: ``"classification"``, ``"regression"`` or ``"multilabel"``, where neither the
            model's config nor the number of outputs tells.

    Returns:
        An object with the tensors ``mean``, ``std`` and ``entropy``.

    Raises:
        TorchdropError: If nothing drops in the model, or its output has no logits.
    """
    validate.count("mc_predict", "samples", samples, 2)
    validate.choice("mc_predict", "kind", kind, *KINDS, None)
    with evaluating(model) as handle:
        state = handle._state
        declared = PROBLEM_TYPES.get(state.placement().view.config("problem_type"))
        kind = kind or state.labels.kind or declared
        mean = squares = torch.zeros(())
        for count, logits in enumerate(_sampled(model, handle, batch, samples), 1):
            values = classes_last(logits) if logits.ndim > 1 else logits[:, None]
            kind = kind or (REGRESSION if values.shape[-1] == 1 else CLASSIFICATION)
            if count == 1:
                are_logits = kind != REGRESSION and not _are_probabilities(
                    model, batch, values, kind
                )
            if are_logits:
                values = values.sigmoid() if kind == MULTILABEL else values.softmax(-1)
            # Welford's update, since a language model's samples would not all fit in memory.
            change = values - mean
            mean = mean + change / count
            squares = squares + change * (values - mean)
    std = (squares / (samples - 1)).sqrt()
    if kind == REGRESSION:
        entropy = (std * math.sqrt(2 * math.pi * math.e)).log()
    else:
        entropy = torch.special.entr(mean)
        if kind == MULTILABEL:
            entropy += torch.special.entr((1 - mean).clamp(min=0))
    if logits.ndim > 3:
        mean, std = mean.movedim(-1, 1), std.movedim(-1, 1)
    return Prediction(mean.view_as(logits), std.view_as(logits), entropy.sum(-1))


def shift(model: nn.Module, batch: Any, samples: int = 20) -> Tensor:
    """MoReDrop's model distributional shift: the mean logits over masks, less the dense logits.

    >>> td.shift(model, batch).abs().mean()

    Args:
        batch: A dict of keyword arguments, a tuple of positional ones, or a tensor.
        samples: How many sub-models to draw.

    Returns:
        A tensor with the shape of the logits.

    Raises:
        TorchdropError: If nothing drops in the model, or its output has no logits.
    """
    validate.count("shift", "samples", samples, 1)
    with evaluating(model) as handle:
        with handle.dense():
            dense = _logits(model, batch)
        total = torch.zeros_like(dense)
        for logits in _sampled(model, handle, batch, samples):
            total += logits - dense
    return total / samples
