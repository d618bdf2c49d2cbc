"""How labels line up with logits, and what kind of task they make."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchdrop.engine.anatomy.view import ModelView
from torchdrop.engine.method.distances import HALF_PRECISION, to_float32
from torchdrop.engine.method.result import CLASSIFICATION, MULTILABEL, REGRESSION, Result

IGNORED = -100
LossFn = Callable[[Tensor, Tensor], Tensor]
_LABEL_NAMES = ("labels", "label", "targets", "target", "y")
PROBLEM_TYPES = {"regression": REGRESSION, "multi_label_classification": MULTILABEL}


def classes_last(logits: Tensor) -> Tensor:
    """Maps and volumes come in torch's own layout, with the classes second."""
    return logits.movedim(1, -1) if logits.ndim > 3 else logits


def _is_per_token(logits: Tensor, labels: Tensor) -> bool:
    return logits.ndim == 3 and labels.shape == logits.shape[:2]


def _next_tokens(labels: Tensor, ignored: int = IGNORED) -> Tensor:
    return F.pad(labels[..., 1:], (0, 1), value=ignored)


def _repeats_input(labels: Tensor, inputs: dict[str, Any]) -> bool:
    """Whether the labels are a copy of the ids, which only a shift makes worth predicting."""
    ids = next(iter(inputs.values()))
    ids = inputs.get("input_ids", ids)
    fits = isinstance(ids, Tensor) and ids.shape == labels.shape
    return fits and bool(((labels == ids) | (labels < 0)).all())


def _prefixed(labels: Tensor, logits: Tensor) -> Tensor:
    """Labels for logits that also cover a prefix, such as prompt tuning's virtual tokens."""
    if logits.ndim == 3 and labels.ndim == 2 and labels.shape[1] < logits.shape[1]:
        return F.pad(labels, (logits.shape[1] - labels.shape[1], 0), value=IGNORED)
    return labels


def call_loss_fn(loss_fn: LossFn, logits: Tensor, labels: Tensor) -> Tensor:
    """The mean loss. It is 0 if every label is ignored, where a plain mean would be NaN."""
    labels = labels.to(logits.device)
    if labels.dtype != torch.long:
        return _call(loss_fn, logits, labels)
    has_any = (labels != IGNORED).any()  # not read, which would wait for the device
    return _call(loss_fn, logits, labels * has_any) * has_any


def _call(loss_fn: LossFn, logits: Tensor, labels: Tensor) -> Tensor:
    # Class weights in half precision would refuse float32 logits.
    is_half = logits.dtype in HALF_PRECISION or labels.dtype in HALF_PRECISION
    if is_half and getattr(getattr(loss_fn, "weight", None), "dtype", None) != logits.dtype:
        logits, labels = to_float32(logits), to_float32(labels)
    if _is_per_token(logits, labels):
        logits, labels = logits.flatten(0, 1), labels.flatten()
    if labels.is_floating_point() and logits.shape == (*labels.shape, 1):
        with suppress(IndexError):  # from a loss_fn that takes that axis away itself
            return loss_fn(logits.squeeze(-1), labels)  # or an error would broadcast to [N, N]
    return loss_fn(logits, labels)


class LabelReader:
    """What one model's labels and loss mean. The first batch that can show a fact settles it."""

    tuple_holds_loss = False
    """Whether the scalar in the model's output tuple is known to be its loss."""
    divides_by_items: bool | None = None
    """Whether the model divides its loss by ``num_items_in_batch``."""

    def __init__(self, loss_fn: LossFn | None) -> None:
        self.loss_fn = loss_fn
        keywords = getattr(loss_fn, "keywords", {})
        self.ignored = getattr(loss_fn, "ignore_index", keywords.get("ignore_index", IGNORED))
        self.shifts: bool | None = None
        self.kind: str | None = None

    def targets(
        self,
        view: ModelView,
        inputs: dict[str, Any],
        logits: Tensor | None,
        mean_loss: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor | None:
        """The labels, each at the position of the logits that predict it.

        ``mean_loss`` gives the model's own loss as a mean, if these were its targets.
        """
        if isinstance(shifted := inputs.get("shift_labels"), Tensor):
            return shifted
        labels = next((inputs[key] for key in _LABEL_NAMES if key in inputs), None)
        if not isinstance(labels, Tensor):
            return None
        causal = view.generates and not view.is_encoder_decoder
        if logits is None:
            return _next_tokens(labels) if causal else labels
        labels = (_prefixed(labels, logits) if causal else labels).to(logits.device)
        if not _is_per_token(logits, labels) or labels.is_floating_point():
            return labels
        if self.shifts is None and mean_loss is not None:
            self.shifts = _loss_shifts(logits, labels, mean_loss, default=causal)
        elif self.shifts is None:
            self.shifts = causal or (view.wraps_causal_model and _repeats_input(labels, inputs))
        return _next_tokens(labels, self.ignored) if self.shifts else labels

    def result(
        self, view: ModelView, loss: Tensor, logits: Tensor | None, targets: Tensor | None
    ) -> Result:
        declared = PROBLEM_TYPES.get(view.config("problem_type"))
        if logits is None or targets is None:
            return Result(loss, logits, kind=declared)
        labelled = (targets != IGNORED) & (targets != self.ignored)
        if targets.numel() == logits.numel():
            if self.kind is None:
                own = declared if self.loss_fn is None else None
                self.kind = own or self._kind_of(loss, logits, targets)
            if self.kind == CLASSIFICATION:
                return Result(loss, classes_last(logits), kind=self.kind)
            return Result(loss, logits, labelled.reshape(logits.shape), self.kind)
        if targets.shape != logits.shape[:-1]:
            second = logits.ndim == 3 and targets.shape == logits.shape[::2]
            logits = logits.mT if second else classes_last(logits)
        if targets.numel() != logits.shape[:-1].numel():
            return Result(loss, logits, kind=declared)
        if targets.is_floating_point():  # such as a mean and a variance for each target
            return Result(loss, logits, labelled.reshape(logits.shape[:-1]), REGRESSION)
        labelled &= (targets >= 0) & (targets < logits.shape[-1])
        return Result(loss, logits, labelled.reshape(logits.shape[:-1]), declared)

    @torch.no_grad()
    def _kind_of(self, loss: Tensor, logits: Tensor, targets: Tensor) -> str:
        """Infer the kind of task from the loss, where there is a target for each logit."""
        exact = targets.reshape(logits.shape).to(logits.dtype)
        known = exact[exact != IGNORED]
        if ((known < 0) | (known > 1)).any():
            return REGRESSION
        outputs, wanted = classes_last(to_float32(logits)), classes_last(to_float32(exact))
        if outputs.shape[-1] > 1 and outputs.logsumexp(-1).abs().max() < 1e-2:
            return CLASSIFICATION  # log-probabilities
        if self.loss_fn is None:
            fits = {
                REGRESSION: F.mse_loss(outputs, wanted),
                MULTILABEL: F.binary_cross_entropy_with_logits(outputs, wanted),
                CLASSIFICATION: -(wanted * outputs.log_softmax(-1)).sum(-1).mean(),
            }
            errors = {kind: float((fit - loss).abs()) for kind, fit in fits.items()}
            nearest = min(errors, key=errors.__getitem__)
            return nearest if errors[nearest] < 0.02 * loss.abs() else REGRESSION
        loss_fn = self.loss_fn
        at_targets = call_loss_fn(loss_fn, exact, targets)
        # A loss on probabilities would refuse the probes below.
        if (
            at_targets.abs() < 1e-6
            or isinstance(loss_fn, nn.BCELoss)
            or loss_fn is F.binary_cross_entropy
        ):
            return REGRESSION
        # Only a softmax ignores a shift, and only a sigmoid's loss is least at the targets' logits.
        if call_loss_fn(loss_fn, exact + 8, targets).isclose(at_targets, rtol=1e-3):
            return CLASSIFICATION
        at_logits = call_loss_fn(loss_fn, exact.logit(eps=0.01), targets)
        return MULTILABEL if at_logits < at_targets else REGRESSION


@torch.no_grad()
def _loss_shifts(
    logits: Tensor, labels: Tensor, mean_loss: Callable[[Tensor], Tensor], *, default: bool
) -> bool:
    """Whether the model's loss is the cross-entropy of each next label. Decoders differ in this."""
    errors = []
    for targets in (labels, _next_tokens(labels)):
        labelled = (targets >= 0) & (targets < logits.shape[-1])
        # Row by row, as a language model's logits may fill the memory that is left.
        total = sum(
            F.cross_entropy(to_float32(row[keep]), wanted[keep].long(), reduction="sum")
            for row, wanted, keep in zip(logits, targets, labelled, strict=True)
        )
        errors.append(float((total / labelled.sum() - mean_loss(targets)).abs()))
    same, shifted = errors
    if min(same, shifted) < 0.1 * max(same, shifted):
        return shifted < same
    return default
