"""Keeps a model loaded and its rows encoded, so that it can be trained many times."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import set_seed

from torchdrop.data.corpus import Corpus
from torchdrop.linear_probe.features import Features
from torchdrop.linear_probe.solver import NO_FOLD, LinearHead, assign_folds, fit_linear_head
from torchdrop.scoring.calibration import per_row_loss
from torchdrop.settings import ReadAs, TrainingSettings
from torchdrop.tasks import registry
from torchdrop.tasks.model import EncodedSplit, Outputs, TaskModel, last_linear
from torchdrop.training.hardware import choose_device, choose_precision, kernels_for
from torchdrop.training.reporter import Reporter

_FEWEST_GROUPS = 5
_MOST_UNLABELLED = 4000
"""A probe takes an even sample of more unlabelled rows, as each must pass through the model."""


@dataclass(frozen=True)
class Probe:
    """A linear head on a frozen model's features, with its cross-validation."""

    head: LinearHead
    centre: Tensor
    """The mean of the features."""
    held_out: Outputs
    """Each row's outputs from the head that was fitted without its fold."""
    rows: Sequence[int]
    folds: Sequence[int]
    """The fold of each of the ``rows`` that it was fitted on."""

    @property
    def loss(self) -> float:
        return float(per_row_loss(*self.held_out).mean())


class Workbench:
    """One model, loaded once, with the splits of a corpus encoded for it.

    Rows are named by their positions in the training split.

    Args:
        task_model: The model, if it is loaded already.

    Raises:
        TorchdropError: If the model cannot be loaded, or does not suit the data.
    """

    def __init__(
        self, settings: TrainingSettings, corpus: Corpus, task_model: TaskModel | None = None
    ) -> None:
        self.corpus, self.device = corpus, choose_device()
        precision = choose_precision(settings.precision, self.device)
        if task_model is None:
            set_seed(settings.seed)  # for the weights that start at random
            task_model = registry.load_model(settings, corpus)
        self.task_model = task_model
        self._given = settings
        self.settings = replace(settings, precision=precision, **task_model.resolved_settings())
        task_model.model.to(self.device)
        self.notes: list[str] = []
        """What the tokenizer found, such as texts that were cut."""
        self.splits = {n: task_model.encode(rows, self.notes) for n, rows in corpus.splits.items()}
        self.unlabelled = None
        if (rows := corpus.unlabelled) is not None:
            self.unlabelled = task_model.encode_unlabelled(
                rows.inputs, rows.path, self.notes, rows.numbers
            )
        self._features = self._features_of(self.splits["train"])
        self._spare: Tensor | None = None
        self._start: dict[Tensor, Tensor] = {}

    def read_as(self, reading: ReadAs) -> Workbench:
        """Return a workbench that shares this encoder, and reads the columns in another way."""
        other = Workbench(self._given, self.corpus, self.task_model.read_as(reading))
        other._start = self._start
        return other

    def report(self, reporter: Reporter) -> None:
        for note in self.notes:
            reporter.note(note)

    def trained_tensors(self) -> dict[str, Tensor]:
        """Return the weights and buffers that training may change, by name."""
        model = self.task_model.model
        weights = {name: p for name, p in model.named_parameters() if p.requires_grad}
        return weights | dict(model.named_buffers())

    @torch.no_grad()
    def reset(self) -> None:
        """Put back the weights and buffers that the model had at the first call."""
        for tensor, start in self._start.items():
            tensor.copy_(start)
        for tensor in self.trained_tensors().values():
            if tensor not in self._start:
                self._start[tensor] = tensor.clone()

    def embed(self, rows: Sequence[int], is_late: Callable[[], bool] = bool) -> list[int]:
        """Compute the frozen features of rows until ``is_late``. Return the rows that have them."""
        with self._frozen():
            return self._features.compute(rows, is_late)

    def embed_unlabelled(self, is_late: Callable[[], bool] = bool) -> Tensor | None:
        """Return the features of a sample of the unlabelled rows. The first call computes them."""
        if self._spare is None and self.unlabelled and not self.task_model.labels_tokens:
            features, total = self._features_of(self.unlabelled), len(self.unlabelled.rows)
            # In a random order, so that the rows that there is time for are a sample too.
            count = min(total, _MOST_UNLABELLED)
            sample = random.Random(0).sample([i * total // count for i in range(count)], count)
            with self._frozen():
                self._spare = torch.cat(features[sorted(features.compute(sample, is_late))])
        return self._spare

    def fit_probe(
        self,
        rows: Sequence[int],
        folds: Sequence[int] | None = None,
        *,
        with_unlabelled: bool = False,
        is_late: Callable[[], bool] = bool,
    ) -> Probe:
        """Fit a linear head on some rows' frozen features. No global random stream is used.

        Args:
            folds: The fold of each of those rows. By default, ``settings.seed`` draws them.
            with_unlabelled: Whether the head may learn from the unlabelled rows too.
            is_late: Once it is true, the best head so far is returned.
        """
        task_model, train = self.task_model, self.corpus.splits["train"].select(rows)
        labels, weights = task_model.probe_labels(train)
        with self._frozen():
            each = self._features[rows]
            hints = self._class_features
            spare = self.embed_unlabelled() if with_unlabelled else None
        features, sizes = torch.cat(each), torch.tensor(list(map(len, each)))
        task_model.centre_features(centre := features.flatten(0, -2).mean(0))
        if folds is not None:
            of_labels = torch.tensor(folds).repeat_interleave(sizes)
        else:
            groups = torch.tensor([self.corpus.train_groups[row] for row in rows])
            if len(groups.unique()) < _FEWEST_GROUPS:  # too few to learn a penalty from
                groups = torch.arange(len(rows))
            groups = groups.repeat_interleave(sizes)
            are_apart = len(groups.unique()) == len(groups)
            of_labels = assign_folds(labels, None if are_apart else groups, self.settings.seed)
        head = fit_linear_head(
            task_model.head_inputs(features),
            labels,
            last_linear(task_model.model).out_features,
            of_labels,
            weights=weights,
            hints=None if hints is None else task_model.head_inputs(hints),
            unlabelled=None if spare is None else task_model.head_inputs(spare),
            is_late=is_late,
        )
        of_rows = of_labels[sizes.cumsum(0) - 1].tolist()
        return Probe(head, centre, self._by_row(head.logits, labels, sizes), list(rows), of_rows)

    def held_out(self, probe: Probe, rows: Sequence[int], folds: Sequence[int]) -> Outputs:
        """Answer any rows, each by the head that a probe has fitted without that row's fold."""
        with self._frozen():
            each = self._features[rows]
        self.task_model.centre_features(probe.centre)
        inputs, sizes = (
            self.task_model.head_inputs(torch.cat(each)),
            torch.tensor([*map(len, each)]),
        )
        of_labels, head = torch.tensor(folds).repeat_interleave(sizes), probe.head
        logits = torch.zeros(len(inputs), head.biases.shape[1])
        for fold in set(folds):
            own = of_labels == fold
            logits[own] = inputs[own] @ head.weights[fold].T + head.biases[fold]
        labels, _ = self.task_model.probe_labels(self.corpus.splits["train"].select(rows))
        return self._by_row(logits, labels, sizes)

    def _by_row(self, logits: Tensor, labels: Tensor, sizes: Tensor) -> Outputs:
        outputs = [logits, labels]
        if self.task_model.labels_tokens:
            outputs = [pad_sequence(list(x.split(sizes.tolist())), True, -100) for x in outputs]
        return Outputs(*(x.numpy() for x in outputs))

    def row_vectors(self, rows: Sequence[int]) -> Tensor:
        """Return the head's frozen input for rows that have features, as a mean over any words."""
        return self.task_model.head_inputs(torch.stack([x.mean(0) for x in self._features[rows]]))

    def changed_encoder(self) -> dict[str, Tensor]:
        """Return the first values of the encoder's tensors that have changed, in half precision."""
        own_head = set(self.task_model.head_tensors())
        return {
            name: self._start[now].to("cpu", torch.half if now.requires_grad else now.dtype)
            for name, now in self.trained_tensors().items()
            if now not in own_head and not torch.equal(now, self._start.get(now, now))
        }

    def install(self, probe: Probe, fold: int = NO_FOLD) -> None:
        """Give the model a probe's head: the one fitted without ``fold``, or else on all rows."""
        self.task_model.centre_features(probe.centre)
        probe.head.copy_to(last_linear(self.task_model.model), fold)

    @cached_property
    def class_names(self) -> EncodedSplit | None:
        """Each class's name as a row of that class, unless names cannot describe a row."""
        names = self.task_model.class_names(self.corpus.splits["train"])
        return None if names is None else self.task_model.encode(names, [])

    @cached_property
    def _class_features(self) -> Tensor | None:
        if (names := self.class_names) is None:
            return None
        return torch.cat(self._features_of(names)[range(len(names.rows))])

    def _features_of(self, split: EncodedSplit) -> Features:
        return Features(self.task_model.embed, split.rows, split.lengths)

    def _frozen(self) -> AbstractContextManager[None]:
        """Prepare the model to compute features, with the weights that it was loaded with."""
        if self._start:
            self.reset()
        self.task_model.model.eval()
        return kernels_for(self.settings.precision, bool(self.splits["train"].lengths))
