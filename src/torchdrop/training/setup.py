"""The steps before training: load the model, resolve the settings, and encode the data."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch.utils.data import ConcatDataset
from transformers import set_seed

from torchdrop.data.corpus import Corpus
from torchdrop.errors import TorchdropError
from torchdrop.settings import Settings
from torchdrop.tasks import registry
from torchdrop.tasks.model import EncodedSplit, LossFn, ProbeFit, TaskModel
from torchdrop.training import ranks
from torchdrop.training.hardware import choose_device, choose_precision, kernels_for
from torchdrop.training.reporter import Reporter
from torchdrop.training.sampler import (
    RowsWithUnlabelled,
    SeededRows,
    SeededSampler,
    TokenBatches,
    collate_with_unlabelled,
)

# Three epochs of a small file are too few updates for a new head to learn. A probe has learnt.
_FEWEST_STEPS = {"random": 200, "probe": 100}
_MOST_EPOCHS = 50
# AdamW and SGD need learning rates, and decays, that are orders of magnitude apart.
_ADAM = {"lr": 1e-3, "weight_decay": 0.05}
_SGD = {"lr": 1e-2, "weight_decay": 5e-4}


@dataclass(frozen=True)
class Setup:
    """All that a run trains with, except its method. Nothing is applied to the model."""

    settings: Settings
    """The user's settings, with every choice that was left to the run filled in."""
    corpus: Corpus
    task_model: TaskModel
    loss_fn: LossFn | None
    splits: dict[str, EncodedSplit]
    sampler: SeededSampler | TokenBatches
    batch_size: int
    """Rows in a training batch, unless the batches are measured in tokens."""
    steps_per_epoch: int
    steps: int
    device: str
    probe: ProbeFit | None = None
    """Under ``--head probe``, the cross-validation of the head that the model now has."""
    unlabelled: EncodedSplit | None = None

    def training_rows(self, with_unlabelled: bool) -> tuple[Any, Callable[[list[Any]], Any]]:
        """Return the rows that ``sampler`` orders, and the function that batches them."""
        labelled, collate = (
            self._seeded(_trained_on(self.splits, self.probe)),
            self.task_model.collate,
        )
        if self.unlabelled is None or not with_unlabelled:
            return labelled.rows, collate
        rows = RowsWithUnlabelled(labelled, self._seeded(self.unlabelled), self.settings.seed)
        return rows, partial(collate_with_unlabelled, collate)

    def _seeded(self, split: EncodedSplit) -> EncodedSplit:
        if not self.task_model.augments:
            return split
        return replace(split, rows=SeededRows(split.rows, self.settings.seed))

    @property
    def eval_batch_size(self) -> int:
        """Twice the training batch, since evaluation stores no activations."""
        if self.settings.batch_tokens is None:
            return 2 * self.batch_size
        scored = [split for name, split in self.splits.items() if name != "train"]
        longest = max(max(split.lengths or [1]) for split in scored or self.splits.values())
        return max(1, 2 * self.settings.batch_tokens // longest)


def set_up(settings: Settings, corpus: Corpus, reporter: Reporter) -> Setup:
    """Load the model for a divided corpus, resolve the settings, encode the rows, fit any probe.

    Raises:
        TorchdropError: If the model cannot be loaded, or does not suit the data or a setting.
    """
    if settings.probe_temperature and (settings.head != "probe" or corpus.classes is None):
        raise TorchdropError(
            "--probe-temperature needs --head probe, and labels that are classes. Leave it out."
        )
    device = choose_device()
    settings = replace(settings, precision=choose_precision(settings.precision, device))
    set_seed(settings.seed)  # for the weights that start at random
    task_model = registry.load_model(settings, corpus)
    if settings.head == "probe" and (problem := task_model.probe_problem()):
        raise TorchdropError(f"--head probe cannot be used. {problem} Leave it out.")
    settings = _with_defaults(settings, task_model)

    balanced, smoothing = settings.class_weight is not None, settings.label_smoothing or 0.0
    loss_fn = task_model.loss_fn(corpus.splits["train"], balanced, smoothing)
    notes: list[str] = []
    splits = {name: task_model.encode(split, notes) for name, split in corpus.splits.items()}
    unlabelled = probe = None
    if (rows := corpus.unlabelled) is not None:
        unlabelled = task_model.encode_unlabelled(rows.inputs, rows.path, notes, rows.numbers)
    for note in notes:
        reporter.note(note)
    if settings.head == "probe":
        task_model.model.to(device)
        with kernels_for(settings.precision, bool(splits["train"].lengths)):
            probe = task_model.fit_probe(
                corpus.splits["train"], splits["train"], settings.seed, rows
            )
        if temperature := settings.probe_temperature:
            task_model.apply_temperature(temperature)
            probe = replace(probe, logits=probe.logits / temperature)

    batch_size = settings.batch_size or task_model.defaults.batch_size
    sampler, batches = _choose_sampler(settings, _trained_on(splits, probe), batch_size)
    steps_per_epoch = math.ceil(batches / settings.accumulate)
    enough = min(math.ceil(_FEWEST_STEPS[settings.head] / steps_per_epoch), _MOST_EPOCHS)
    epochs = settings.epochs or max(task_model.defaults.epochs, enough)
    return Setup(
        settings=replace(settings, epochs=None if settings.max_steps else float(epochs)),
        corpus=corpus,
        task_model=task_model,
        loss_fn=loss_fn,
        splits=splits,
        sampler=sampler,
        batch_size=batch_size,
        steps_per_epoch=steps_per_epoch,
        steps=settings.max_steps or math.ceil(epochs * steps_per_epoch),
        device=device,
        probe=probe,
        unlabelled=unlabelled,
    )


def _trained_on(splits: dict[str, EncodedSplit], probe: ProbeFit | None) -> EncodedSplit:
    """Return the training rows, and the classes' names too if they helped the probe."""
    train = splits["train"]
    if probe is None or (names := probe.class_names) is None:
        return train
    lengths = [*(train.lengths or ()), *(names.lengths or ())]
    return EncodedSplit(ConcatDataset([train.rows, names.rows]), lengths)


def _with_defaults(settings: Settings, task_model: TaskModel) -> Settings:
    """Fill in what the user left out, with the values that suit the model."""
    suited = task_model.defaults
    names = ["lr", "optimizer", "schedule", "warmup", "weight_decay", "label_smoothing"]
    if not (settings.batch_size or settings.batch_tokens):
        names.append("batch_tokens" if suited.batch_tokens else "batch_size")
    defaults = {name: getattr(suited, name) for name in names}
    if settings.optimizer and (settings.optimizer == "sgd") != (suited.optimizer == "sgd"):
        defaults |= _SGD if settings.optimizer == "sgd" else _ADAM
    if settings.optimizer == "adam":  # its decay goes through the moments, and is far stronger
        defaults["weight_decay"] = 0.0
    missing = {name: value for name, value in defaults.items() if getattr(settings, name) is None}
    return replace(settings, **missing | task_model.resolved_settings())


def _choose_sampler(
    settings: Settings, train: EncodedSplit, batch_size: int
) -> tuple[SeededSampler | TokenBatches, int]:
    """Return the order of the training data, and how many batches each process takes an epoch."""
    seed = settings.seed
    if settings.batch_tokens:
        batches = TokenBatches(train, settings.batch_tokens, seed, ranks.rank(), ranks.count())
        return batches, len(batches)
    at_once, size = batch_size * ranks.count(), len(train.rows)
    sampler = SeededSampler(size, at_once * settings.accumulate, seed, train.lengths)
    return sampler, math.ceil(size / at_once)
