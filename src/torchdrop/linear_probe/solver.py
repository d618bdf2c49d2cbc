"""Fits a linear head on fixed features, with its penalty chosen by cross-validation."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from torchdrop.linear_probe.self_training import guess_classes, nearest_rows
from torchdrop.scoring.calibration import fit_temperature, per_row_metrics

# Factors on half the squared weights, against the summed loss of features whose length is about 1.
_PENALTIES = (3.0, 1.0, 0.3, 0.1, 0.03, 0.01, 0.003, 0.001)
_RIDGE_PENALTIES = tuple(10 ** (power / 4) for power in range(16, -13, -1))
NO_FOLD = -1
_MANY_ROWS = 10_000
_LOGITS_AT_ONCE = 2**20
_FEWEST_ITERATIONS, _MOST_ITERATIONS = 3, 40
_COSINE_SCALE = 20
_GUESSING_ROUNDS = 2
_GUESSES_PER_LABEL = 2.0
"""Together, the unlabelled rows count as at most this many times the labelled ones."""


@dataclass(frozen=True)
class LinearHead:
    """Fitted linear layers, which take the features as they were given.

    ``weights`` and ``biases`` hold the layer that was fitted without each fold, and lastly the one
    that was fitted on all rows.
    """

    weights: Tensor
    biases: Tensor
    logits: Tensor
    """Each row's outputs from the layer of its fold. They are 0 for a row that is in no fold."""
    penalty: float
    used_hints: bool = False
    used_unlabelled: bool = False

    @torch.no_grad()
    def copy_to(self, layer: nn.Linear, fold: int = NO_FOLD) -> None:
        layer.weight.copy_(self.weights[fold])
        layer.bias.copy_(self.biases[fold])


class _OutOfTimeError(Exception):
    pass


def fit_linear_head(
    features: Tensor,
    labels: Tensor,
    outputs: int,
    folds: Tensor,
    *,
    weights: Tensor | None = None,
    hints: Tensor | None = None,
    unlabelled: Tensor | None = None,
    is_late: Callable[[], bool] = bool,
) -> LinearHead:
    """Fit a logistic or ridge regression on all rows, and one without each fold.

    Args:
        features: One vector for each row or token, on the CPU.
        labels: Class numbers; or a 0 or 1 for each row and class; or one float for each row.
        outputs: The number of classes, or 1 for regression.
        folds: Each row's fold, from 0, or ``NO_FOLD`` for a row that is never held out.
        weights: How much each label counts, in the shape of ``labels``. For classes only.
        hints: Features that describe each class. Each becomes one more row of its class, which
            is never held out, if that lowers the cross-validated loss.
        unlabelled: Features of rows without a class. The head is fitted on its own guesses for
            them as well, if that lowers the cross-validated loss. For one class a row only.
        is_late: Once it is true, the best solution so far is returned, or the classes' means.
    """
    mean = features.mean(0)
    # The floor keeps rounding errors from becoming features where all rows are alike.
    scale = max(float(features.var(0, correction=0).sum().sqrt()), 1e-3 * float(mean.norm())) or 1.0
    parts = [features, *(part for part in (hints, unlabelled) if part is not None)]
    rows = torch.cat(parts).sub_(mean).div_(scale)
    axes = _principal_axes(rows)
    rows = rows @ axes
    if labels.ndim == 1 and labels.is_floating_point():
        head = _fit_ridge(rows, labels, folds)
    else:
        weights = torch.ones(labels.shape) if weights is None else weights
        spare = 0 if unlabelled is None else len(unlabelled)
        head = _LogisticFolds(rows, labels, outputs, weights, folds, spare, is_late).choose()
    unscaled = head.weights @ axes.T / scale
    return replace(head, weights=unscaled, biases=head.biases - unscaled @ mean)


def _principal_axes(rows: Tensor) -> Tensor:
    """Return a basis, as columns, in which the features are uncorrelated."""
    if len(rows) < rows.shape[1]:
        return torch.linalg.svd(rows.double(), full_matrices=False).Vh.T.float()
    return torch.linalg.eigh((rows.T @ rows).double()).eigenvectors.float()


def _fit_ridge(rows: Tensor, labels: Tensor, folds: Tensor) -> LinearHead:
    """Solve for all penalties at once, and choose the one with the least held-out error."""
    penalties, weights, biases = torch.tensor(_RIDGE_PENALTIES), [], []
    held_out = torch.zeros(len(rows), len(penalties))
    for fold in range(int(folds.max()) + 2):
        known, values = rows[folds != fold], labels[folds != fold]
        centred = known - known.mean(0)
        axes = _principal_axes(centred)
        centred = centred @ axes
        spread = centred.square().sum(0)[:, None] + penalties
        weights.append(axes @ ((centred.T @ (values - values.mean()))[:, None] / spread))
        biases.append(values.mean() - known.mean(0) @ weights[-1])
        held_out[folds == fold] = rows[folds == fold] @ weights[-1] + biases[-1]
    best = int((held_out - labels[:, None])[folds != NO_FOLD].square().sum(0).argmin())
    chosen = torch.stack(weights)[:, None, :, best], torch.stack(biases)[:, best, None]
    return LinearHead(*chosen, held_out[:, best, None], _RIDGE_PENALTIES[best])


def assign_folds(labels: Tensor, groups: Tensor | None, seed: int) -> Tensor:
    """Return each row's fold. Without groups, each class is spread evenly over the folds."""
    count = 5 if len(labels) <= _MANY_ROWS else 3
    generator = torch.Generator().manual_seed(seed)
    if groups is not None:
        distinct, group = groups.unique(return_inverse=True)
        return torch.randperm(len(distinct), generator=generator)[group] % count
    # A row with several classes goes by its rarest.
    strata = labels if labels.ndim == 1 else (labels / labels.sum(0).clamp(min=1)).argmax(1)
    shuffled = torch.randperm(len(labels), generator=generator)
    return shuffled[strata[shuffled].argsort(stable=True)].argsort() % count


class _LogisticFolds:
    """The logistic regressions of all folds, and lastly of all rows, solved as one problem.

    ``rows`` holds the labelled rows, perhaps one hint for each class, and then ``unlabelled``
    rows. A solution has the shape (features and bias, regressions, classes).
    """

    def __init__(
        self,
        rows: Tensor,
        labels: Tensor,
        classes: int,
        weights: Tensor,
        folds: Tensor,
        unlabelled: int,
        is_late: Callable[[], bool],
    ) -> None:
        self.is_late, self.evaluations = is_late, 0
        self.labels, self.weights, self.folds, self.classes = labels, weights, folds, classes
        # The bias is penalised too, so that it stays finite for a class that a fold lacks.
        rows = nn.functional.pad(rows, (0, 1), value=1.0)
        self.rows, self.unlabelled = rows.split([len(rows) - unlabelled, unlabelled])
        self.guess_weight = min(1.0, _GUESSES_PER_LABEL * len(labels) / max(unlabelled, 1))
        self.guesses: Tensor | None = None
        self.spread = self.rows.square().sum(0)
        self.exclusive, self.hints = labels.ndim == 1, len(self.rows) - len(labels)
        self.trains_on = folds[:, None] != torch.arange(int(folds.max()) + 2)
        self.scored = labels.clone()
        self.scored[folds == NO_FOLD] = -100
        if self.exclusive:  # no penalty can make a head right about a class that it never saw
            counts = torch.zeros(classes, self.trains_on.shape[1])
            counts.index_add_(0, labels, self.trains_on.float())
            self.scored[counts[labels, folds] == 0] = -100

    def choose(self) -> LinearHead:
        """Weaken the penalty while the held-out loss falls, and then try the other rows."""
        solution = torch.zeros(self.rows.shape[1], self.trains_on.shape[1], self.classes)
        best: tuple[float, LinearHead, Tensor] | None = None
        for penalty in _PENALTIES:
            solution = self._solve(solution, penalty, hinted=False)
            loss, head = self._score(solution, penalty)
            if best is not None and loss >= best[0]:
                break
            best = loss, head, solution
            if self.is_late():
                rough = self._score(self._class_means(), penalty) if self.exclusive else best
                return head if loss <= rough[0] else rough[1]
        assert best is not None
        loss, head, solution = best
        if self.hints:
            hinted_solution = self._solve(solution, head.penalty, hinted=True)
            hinted_loss, hinted = self._score(hinted_solution, head.penalty)
            if hinted_loss < loss:
                loss, head, solution = (
                    hinted_loss,
                    replace(hinted, used_hints=True),
                    hinted_solution,
                )
        if len(self.unlabelled):
            guessed_loss, guessed = self._self_train(solution, head)
            if guessed_loss < loss:
                return replace(guessed, used_hints=head.used_hints, used_unlabelled=True)
        return head

    def _class_means(self) -> Tensor:
        """Return the solution that picks the nearest mean of a class. It takes no search."""
        rows, solution = self.rows[: len(self.labels), :-1], []
        for trains_on in self.trains_on.T:
            known = self.labels[trains_on]
            sums = torch.zeros(self.classes, rows.shape[1]).index_add_(0, known, rows[trains_on])
            means = nn.functional.normalize(sums)
            solution.append(nn.functional.pad(_COSINE_SCALE * means, (0, 1)).T)
        return torch.stack(solution, 1)

    def _self_train(self, solution: Tensor, head: LinearHead) -> tuple[float, LinearHead]:
        """Fit each regression on its own guesses too. These never see its held-out labels."""
        count = len(self.rows) if head.used_hints else len(self.labels)
        neighbours = nearest_rows(self.unlabelled[:, :-1], self.rows[:count, :-1])
        classes = torch.cat([self.labels, torch.arange(count - len(self.labels))])
        known = nn.functional.one_hot(classes, self.classes).float()
        seen = nn.functional.pad(self.trains_on, (0, 0, 0, count - len(self.labels)), value=True)
        self.spread += self.guess_weight * self.unlabelled.square().sum(0)
        for _ in range(_GUESSING_ROUNDS):
            calibrated = solution / self._held_out(solution)[1]
            each = [
                guess_classes(self.unlabelled @ weight, neighbours, known * has_say[:, None])
                for weight, has_say in zip(calibrated.unbind(1), seen.T, strict=True)
            ]
            self.guesses = torch.stack(each, 1)
            solution = self._solve(solution, head.penalty, head.used_hints)
        return self._score(solution, head.penalty)

    def _held_out(self, solution: Tensor) -> tuple[Tensor, float]:
        """Return each row's logits from the regression without it, and their best temperature."""
        logits = torch.zeros(len(self.labels), self.classes)
        for fold in range(solution.shape[1] - 1):
            held = (self.folds == fold).nonzero()[:, 0]
            logits[held] = self.rows[held] @ solution[:, fold]
        return logits, fit_temperature(logits, self.scored, self.weights)

    def _score(self, solution: Tensor, penalty: float) -> tuple[float, LinearHead]:
        """Return the held-out log loss and the head, both at the temperature that suits them.

        A penalty also shrinks the logits. Without a temperature, the loss would favour weak
        penalties for that reason alone.
        """
        logits, temperature = self._held_out(solution)
        logits, final = logits / temperature, solution.permute(1, 2, 0) / temperature
        loss = per_row_metrics(logits, self.scored)[:, 0] @ self.weights[self.scored != -100]
        return float(loss), LinearHead(final[..., :-1], final[..., -1], logits, penalty)

    def _solve(self, start: Tensor, penalty: float, hinted: bool) -> Tensor:
        """Run L-BFGS, in units that make the curvature about equal along every axis."""
        sample = self.rows[:: 1 + len(self.rows) // 1000] @ start[:, -1]
        chances = sample.softmax(-1) if self.exclusive else sample.sigmoid()
        curvature = (chances * (1 - chances)).mean(0).clamp(min=1e-6)
        unit = (self.spread[:, None, None] * curvature + penalty).rsqrt()
        scaled = start / unit
        optimizer = torch.optim.LBFGS(
            [scaled],
            max_iter=_MOST_ITERATIONS,
            history_size=5,
            tolerance_change=1e-5 * len(self.labels),
            line_search_fn="strong_wolfe",
        )

        least, best = math.inf, start

        def evaluate() -> Any:
            nonlocal least, best
            if self.evaluations > _FEWEST_ITERATIONS and self.is_late():
                raise _OutOfTimeError
            self.evaluations += 1
            solution = scaled * unit
            loss, gradient = self._loss(solution, hinted)
            scaled.grad = gradient.add_(solution, alpha=penalty).mul_(unit)
            loss += penalty / 2 * float(solution.square().sum())
            if loss < least:
                least, best = loss, solution
            return loss

        with suppress(_OutOfTimeError):
            optimizer.step(evaluate)
        return best

    @torch.no_grad()
    def _loss(self, solution: Tensor, hinted: bool) -> tuple[float, Tensor]:
        """Return the summed log loss of all the regressions, and its gradient."""
        count, step = len(self.labels), max(1, _LOGITS_AT_ONCE // solution[0].numel())
        parts = list(
            zip(
                self.rows[:count].split(step),
                self.labels.split(step),
                self.weights.split(step),
                self.trains_on.split(step),
                strict=True,
            )
        )
        if hinted:
            own = torch.arange(self.hints) if self.exclusive else torch.eye(self.hints)
            always = torch.ones(self.hints, solution.shape[1], dtype=torch.bool)
            parts.append((self.rows[count:], own, torch.ones(own.shape), always))
        total, gradient = 0.0, torch.zeros_like(solution)
        for rows, labels, weights, trains_on in parts:
            logits = (rows @ solution.flatten(1)).unflatten(1, solution.shape[1:])
            weights = weights.view(len(rows), 1, -1) * trains_on[..., None]
            if self.exclusive:
                log_p, row = logits.log_softmax(-1), torch.arange(len(rows))
                losses, errors = -log_p[row, :, labels, None], log_p.exp()
                errors[row, :, labels] -= 1
            else:
                losses = nn.functional.softplus(logits) - logits * labels[:, None]
                errors = logits.sigmoid() - labels[:, None]
            total += float((losses * weights).sum())
            gradient.flatten(1).addmm_(rows.T, errors.mul_(weights).flatten(1))
        if self.guesses is not None:
            for rows, guesses in zip(
                self.unlabelled.split(step), self.guesses.split(step), strict=True
            ):
                log_p = (rows @ solution.flatten(1)).view_as(guesses).log_softmax(-1)
                total -= self.guess_weight * float((guesses * log_p).sum())
                errors = log_p.exp_().mul_(guesses.sum(-1, keepdim=True)).sub_(guesses)
                gradient.flatten(1).addmm_(rows.T, errors.flatten(1), alpha=self.guess_weight)
        return total, gradient
