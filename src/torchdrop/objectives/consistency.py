"""Consistency training on unlabelled rows, after UDA (Xie et al., 2020)."""

from __future__ import annotations

import warnings
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torchdrop.extend import (
    Objective,
    Pass,
    Passes,
    Rate,
    Result,
    TorchdropError,
    TorchdropWarning,
    is_recorded,
    validate,
)

_DECAY = 0.98
_STEPS_BEFORE_WARNING = 20


def _unlabelled(result: Result) -> tuple[Tensor, Tensor]:
    """The log-probabilities, and the positions of the rows that have no label, less padding."""
    logits, labelled = result.logits, result.mask
    has_classes = logits is not None and logits.ndim > 1 and logits.shape[-1] > 1
    if logits is None or not has_classes or result.kind not in (None, "classification"):
        raise TorchdropError(
            "Consistency needs logits over classes, with one label for each row or token. For "
            "regression or several labels a row, use RDrop or MoReDrop. In handle.loss, return "
            "td.Result(loss, logits=logits, mask=labels != -100)."
        )
    if labelled is None or labelled.shape != logits.shape[:-1]:
        labelled = torch.ones(logits.shape[:-1], dtype=torch.bool, device=logits.device)
    rows = ~labelled.bool().reshape(len(labelled), -1).any(1)
    positions = rows.view(-1, *[1] * (labelled.ndim - 1)).expand_as(labelled)
    if result.attention_mask is not None:
        positions = positions & result.attention_mask.to(positions.device).bool()
    return logits.float().clamp(min=-1e5).log_softmax(-1), positions.to(logits.device)


@dataclass(frozen=True)
class Consistency(Objective):
    """Train a sub-model on the labels, and on the dense model's guesses where there are none.

    >>> handle = td.apply(model, td.UniDrop(structure=0), td.Consistency())

    A row is unlabelled if all of its labels are -100.

    Args:
        p: Short for adding ``Dropout(p)``.
        weight: The weight of the unlabelled rows' mean KL divergence.
        temperature: Below 1, it sharpens the dense model's probabilities.
        threshold: A guess counts only if its top probability, before sharpening, is this or more.
        align: First divide the probabilities by their running mean, which suits even classes.
    """

    p: Rate | None = None
    _: KW_ONLY
    weight: float = 1.0
    temperature: float = 0.5
    threshold: float = 0.0
    align: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        validate.number("Consistency", "temperature", self.temperature, 0.001)
        validate.number("Consistency", "threshold", self.threshold, 0, 1)
        validate.choice("Consistency", "align", self.align, True, False)

    def plan(self) -> list[Pass]:
        return [Pass(noisy=False, grad=False), Pass(noisy=True)]

    def loss(self, dense: Result, sub: Result) -> Tensor:
        (guess, positions), (student, _) = _unlabelled(dense), _unlabelled(sub)
        teacher = (guess.detach() / self.temperature).log_softmax(-1)
        divergence = (teacher.exp() * (teacher - student)).sum(-1)
        counted = positions & (guess.amax(-1).exp() >= self.threshold)
        return sub.loss + self.weight * divergence.where(counted, 0).sum() / positions.sum().clamp(
            1
        )

    def run_passes(self, memory: dict[str, Any]) -> Passes:
        plan = self.plan()
        dense, sub = _zero_if_no_labels((yield plan[0])), _zero_if_no_labels((yield plan[1]))
        guess, positions = _unlabelled(dense)
        if not is_recorded():
            _expect_unlabelled_rows(positions, memory)
        if self.align:
            dense = replace(dense, logits=guess - _running_mean(guess, positions, memory).log())
        return self.make_outcome(plan, [dense, sub])


def _zero_if_no_labels(result: Result) -> Result:
    """A mean over no labels is NaN."""
    if result.mask is None:
        return result
    return replace(result, loss=result.loss.where(result.mask.any().to(result.loss.device), 0))


def _running_mean(guess: Tensor, positions: Tensor, memory: dict[str, Any]) -> Tensor:
    """Update the mean probability of each class over unlabelled positions. It starts even."""
    classes = guess.shape[-1]
    before = memory.get("mean", guess.new_full((classes,), 1 / classes)).to(guess.device)
    total = guess.exp().where(positions.unsqueeze(-1), 0).reshape(-1, classes).sum(0)
    now = (total / positions.sum().clamp(1)).where(positions.any(), before)
    memory["mean"] = (_DECAY * before + (1 - _DECAY) * now).clamp(min=1e-8)
    return memory["mean"]


def _expect_unlabelled_rows(positions: Tensor, memory: dict[str, Any]) -> None:
    step = memory["_steps"] = memory.get("_steps", 0) + 1
    if step <= _STEPS_BEFORE_WARNING:
        memory["_seen"] = positions.any() | memory.get("_seen", False)
    if step == _STEPS_BEFORE_WARNING and not memory["_seen"]:
        warnings.warn(
            f"Consistency has seen no unlabelled row in {step} steps, so it adds nothing. Put such "
            "rows into the batches, with -100 for their labels.",
            TorchdropWarning,
            stacklevel=2,
        )
