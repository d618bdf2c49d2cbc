"""How labels line up with logits, and what kind of task they make."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchdrop.engine.anatomy import Anatomy
from torchdrop.engine.result import CLASSIFICATION, MULTILABEL, REGRESSION, Result, widen

IGNORED = -100
LossFn = Callable[[Tensor, Tensor], Tensor]
PROBLEM_TYPES = {"regression": REGRESSION, "multi_label_classification": MULTILABEL}


def _is_per_token(logits: Tensor, labels: Tensor) -> bool:
    return logits.ndim == 3 and labels.shape == logits.shape[:2]


def _next_tokens(labels: Tensor) -> Tensor:
    return F.pad(labels[..., 1:], (0, 1), value=IGNORED)


def _prefixed(labels: Tensor, logits: Tensor) -> Tensor:
    """Labels for logits that also cover a prefix, such as prompt tuning's virtual tokens."""
    if logits.ndim == 3 and labels.ndim == 2 and labels.shape[1] < logits.shape[1]:
        return F.pad(labels, (logits.shape[1] - labels.shape[1], 0), value=IGNORED)
    return labels


def call_loss_fn(loss_fn: LossFn, logits: Tensor, labels: Tensor) -> Tensor:
    logits, labels = widen(logits), widen(labels.to(logits.device))
    if _is_per_token(logits, labels):
        logits, labels = logits.flatten(0, 1), labels.flatten()
    if labels.is_floating_point() and logits.shape == (*labels.shape, 1):
        logits = logits.squeeze(-1)  # or a squared error would broadcast to [N, N]
    return loss_fn(logits, labels)


class Labelling:
    """What one model's labels mean. Learnt from its first batch, where its loss can tell."""

    def __init__(self, loss_fn: LossFn | None) -> None:
        self.loss_fn = loss_fn
        self.shifts: bool | None = None
        self.kind: str | None = None

    def targets(
        self,
        anatomy: Anatomy,
        inputs: dict[str, Any],
        logits: Tensor | None,
        mean_loss: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor | None:
        """The labels, each at the position of the logits that predict it.

        ``mean_loss`` gives the model's own loss on mean scale, were these its targets.
        """
        if isinstance(shifted := inputs.get("shift_labels"), Tensor):
            return shifted
        labels = next((inputs[key] for key in ("labels", "targets") if key in inputs), None)
        if not isinstance(labels, Tensor):
            return None
        causal = anatomy.generates and not anatomy.config("is_encoder_decoder")
        if logits is None:
            return _next_tokens(labels) if causal else labels
        labels = (_prefixed(labels, logits) if causal else labels).to(logits.device)
        if not _is_per_token(logits, labels) or labels.is_floating_point():
            return labels
        if self.shifts is None and mean_loss is not None:
            self.shifts = _loss_shifts(logits, labels, mean_loss, default=causal)
        return _next_tokens(labels) if (causal if self.shifts is None else self.shifts) else labels

    def result(
        self, anatomy: Anatomy, loss: Tensor, logits: Tensor | None, targets: Tensor | None
    ) -> Result:
        declared = PROBLEM_TYPES.get(anatomy.config("problem_type"))
        if logits is None or targets is None:
            return Result(loss, logits, kind=declared)
        labelled = targets != IGNORED
        one_each = targets.numel() == logits.numel()
        if one_each and (targets.is_floating_point() or logits.shape[-1] > 1 or logits.ndim == 1):
            if self.kind is None:
                own = declared if self.loss_fn is None else None
                self.kind = own or self._kind_of(loss, logits, targets)
            mask = None if self.kind == CLASSIFICATION else labelled.reshape(logits.shape)
            return Result(loss, logits, mask, self.kind)
        # Torch's own layout has the classes second, as in a segmentation map.
        second = logits.ndim == 4 or targets.shape == (logits.shape[0], *logits.shape[2:])
        if second and logits.ndim > 2 and targets.shape != logits.shape[:-1]:
            logits = logits.movedim(1, -1)
        if targets.numel() == logits.shape[:-1].numel():
            return Result(loss, logits, labelled.reshape(logits.shape[:-1]), declared)
        return Result(loss, logits, kind=declared)

    @torch.no_grad()
    def _kind_of(self, loss: Tensor, logits: Tensor, targets: Tensor) -> str:
        """Tell the kind from the loss, where there is a target for each logit."""
        logits = widen(logits)
        exact = targets.reshape(logits.shape).to(logits.dtype)
        if self.loss_fn is None:
            fits = {
                REGRESSION: F.mse_loss(logits, exact),
                MULTILABEL: F.binary_cross_entropy_with_logits(logits, exact),
                CLASSIFICATION: -(exact * logits.log_softmax(-1)).sum(-1).mean(),
            }
            matching = (kind for kind, fit in fits.items() if torch.isclose(fit, loss, rtol=0.02))
            return next(matching, REGRESSION)
        # Only a regression loss is 0 at the targets, and only a softmax ignores a shift.
        at_targets = call_loss_fn(self.loss_fn, exact, targets)
        if at_targets.abs() < 1e-6:
            return REGRESSION
        shifted = call_loss_fn(self.loss_fn, exact + 8, targets)
        return CLASSIFICATION if torch.isclose(shifted, at_targets, rtol=1e-3) else MULTILABEL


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
            F.cross_entropy(widen(row[keep]), wanted[keep].long(), reduction="sum")
            for row, wanted, keep in zip(logits, targets, labelled, strict=True)
        )
        errors.append(float((total / labelled.sum() - mean_loss(targets)).abs()))
    same, shifted = errors
    if min(same, shifted) < 0.1 * max(same, shifted):
        return shifted < same
    return default
