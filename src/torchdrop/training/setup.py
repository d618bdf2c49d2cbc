"""The steps before training: load the model, resolve the settings, and encode the data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial

from torch.utils.data import ConcatDataset

from torchdrop.data.corpus import Corpus
from torchdrop.errors import TorchdropError
from torchdrop.linear_probe.solver import NO_FOLD
from torchdrop.settings import TrainingSettings
from torchdrop.tasks.common.defaults import TrainingDefaults
from torchdrop.tasks.model import EncodedSplit, LossFn, TaskModel
from torchdrop.training import distributed
from torchdrop.training.batches import (
    UNLABELLED_PER_ROW,
    Batch,
    Batches,
    Collate,
    RowsWithUnlabelled,
    SeededRows,
    SeededSampler,
    TokenBatches,
    collate_with_unlabelled,
)
from torchdrop.training.fixed_shapes import FixedShapes
from torchdrop.training.hardware import kernels_for
from torchdrop.training.reporter import Reporter
from torchdrop.training.unlabelled import uses_unlabelled
from torchdrop.training.workbench import Probe, Workbench

# Three epochs of a small file are too few updates for a new head to learn. A probe has learnt.
_FEWEST_STEPS = {"random": 200, "probe": 100}
_MOST_EPOCHS = 50
# AdamW and SGD need learning rates, and decays, that are orders of magnitude apart.
_ADAM = {"lr": 1e-3, "weight_decay": 0.05}
_SGD = {"lr": 1e-2, "weight_decay": 5e-4}


@dataclass(frozen=True)
class Setup:
    """All that a run trains with, except its method. Nothing is applied to the model."""

    settings: TrainingSettings
    """The user's settings, with every choice that was left to the run filled in."""
    corpus: Corpus
    task_model: TaskModel
    loss_fn: LossFn | None
    splits: dict[str, EncodedSplit]
    """``train`` holds the rows that are trained on, with the classes' names if those helped."""
    sampler: SeededSampler | TokenBatches
    batch_size: int
    """Rows in a training batch, unless the batches are measured in tokens."""
    steps_per_epoch: int
    steps: int
    device: str
    probe: Probe | None = None
    """Under ``--head probe``, the cross-validation of the head that the model now has."""
    unlabelled: EncodedSplit | None = None
    shapes: FixedShapes | None = None
    """Under ``--compile``."""

    @property
    def _mixes_unlabelled(self) -> bool:
        return self.unlabelled is not None and uses_unlabelled(self.settings.method)

    def batches(self) -> Batches:
        """Return the training batches, with unlabelled rows if the method learns from them."""
        settings, task_model, splits = self.settings, self.task_model, [self.splits["train"]]
        if self.unlabelled is not None and self._mixes_unlabelled:
            splits.append(self.unlabelled)
        may_move = self.device != "cpu" and not settings.workers
        on_device = task_model.collate_on_device(splits) if may_move else None
        collate: Collate = on_device or task_model.collate
        labelled, *unlabelled = map(self._seeded, splits)
        rows = labelled.rows
        if unlabelled:
            rows = RowsWithUnlabelled(labelled, unlabelled[0], settings.seed)
            collate = partial(collate_with_unlabelled, collate)
        if self.shapes is not None:
            collate = partial(self.shapes.collate, collate)
        sizes = self.batch_size, settings.accumulate, settings.workers
        pins = self.device == "cuda" and on_device is None
        return Batches(rows, collate, self.sampler, *sizes, pins=pins)

    def is_full(self, batch: Batch) -> bool:
        """Return whether a batch has the usual number of rows, as an epoch's last may not."""
        rows = min(self.batch_size, len(self.splits["train"].rows))
        if self.settings.batch_tokens:
            rows = max(1, self.settings.batch_tokens // batch["input_ids"][0].numel())
        return len(batch["labels"]) == rows * (1 + UNLABELLED_PER_ROW * self._mixes_unlabelled)

    def epochs_after(self, step: int) -> float:
        """Return how often training has passed over the rows after ``step`` updates."""
        batches = len(self.sampler)
        if isinstance(self.sampler, SeededSampler):
            batches = math.ceil(batches / (self.batch_size * distributed.count()))
        epochs, updates = divmod(step, self.steps_per_epoch)
        return epochs + updates * self.settings.accumulate / batches

    def kernels(self) -> AbstractContextManager[None]:
        """Return the context in which the model should compute."""
        return kernels_for(self.settings.precision, bool(self.splits["train"].lengths))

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


def set_up(settings: TrainingSettings, corpus: Corpus, reporter: Reporter) -> Setup:
    """Load the model for a divided corpus, resolve the settings, encode the rows, fit any probe.

    Raises:
        TorchdropError: If the model cannot be loaded, or does not suit the data or a setting.
    """
    check_probe_temperature(settings, corpus)
    bench, probe = Workbench(settings, corpus), None
    if settings.head == "probe":
        if problem := bench.task_model.probe_problem():
            raise TorchdropError(f"--head probe cannot be used. {problem} Leave it out.")
        rows = range(len(corpus.splits["train"]))
        benches = [bench, *map(bench.read_as, bench.task_model.readings[1:])]
        probes = {each: each.fit_probe(rows, with_unlabelled=True) for each in benches}
        bench, probe = min(probes.items(), key=lambda item: item[1].loss)
    bench.report(reporter)
    return set_up_on(bench, bench.settings, probe)


def check_probe_temperature(settings: TrainingSettings, corpus: Corpus) -> None:
    if settings.probe_temperature and (settings.head != "probe" or corpus.classes is None):
        raise TorchdropError(
            "--probe-temperature needs --head probe, and labels that are classes. Leave it out."
        )


def set_up_on(
    bench: Workbench,
    settings: TrainingSettings,
    probe: Probe | None,
    rows: Sequence[int] | None = None,
    fold: int = NO_FOLD,
) -> Setup:
    """Prepare one training of a loaded model.

    Args:
        settings: The workbench's settings, or others that need no other model or encoding.
        probe: The head to start from.
        rows: The positions of the rows to train on. By default, all of them.
        fold: The fold that those rows lack, whose head the probe holds.
    """
    task_model, corpus, train = bench.task_model, bench.corpus, bench.splits["train"]
    task_model.model.config.use_cache = False  # only generation needs a cache, and asks for it
    if rows is not None:
        examples, train = corpus.splits["train"].select(rows), train.select(rows)
        corpus = replace(corpus, splits=corpus.splits | {"train": examples})
    train = task_model.training_rows(train)
    settings = _with_defaults(settings, task_model.defaults_for(train))
    if probe is not None:
        bench.install(probe, fold)
        if settings.probe_temperature:
            task_model.apply_temperature(settings.probe_temperature)
        if probe.head.used_hints and (names := bench.class_names):
            lengths = [*(train.lengths or ()), *(names.lengths or ())]
            train = EncodedSplit(ConcatDataset([train.rows, names.rows]), lengths)

    balanced, smoothing = settings.class_weight is not None, settings.label_smoothing or 0.0
    batch_size = settings.batch_size or task_model.defaults.batch_size
    shapes, ordered = None, train
    if settings.compile:
        shapes = FixedShapes.of(task_model, [train, *filter(None, [bench.unlabelled])])
        if settings.batch_tokens:  # the padding counts, so each width has one number of rows
            ordered = replace(train, lengths=list(map(shapes.padded_length, train.lengths or ())))
    sampler, batches = _choose_sampler(settings, ordered, batch_size)
    steps_per_epoch = math.ceil(batches / settings.accumulate)
    enough = min(math.ceil(_FEWEST_STEPS[settings.head] / steps_per_epoch), _MOST_EPOCHS)
    epochs = settings.epochs or max(task_model.defaults.epochs, enough)
    return Setup(
        settings=replace(settings, epochs=None if settings.max_steps else float(epochs)),
        corpus=corpus,
        task_model=task_model,
        loss_fn=task_model.loss_fn(corpus.splits["train"], balanced, smoothing),
        splits=bench.splits | {"train": train},
        sampler=sampler,
        batch_size=batch_size,
        steps_per_epoch=steps_per_epoch,
        steps=settings.max_steps or math.ceil(epochs * steps_per_epoch),
        device=bench.device,
        probe=probe,
        unlabelled=bench.unlabelled,
        shapes=shapes,
    )


def _with_defaults(settings: TrainingSettings, suited: TrainingDefaults) -> TrainingSettings:
    """Fill in what the user left out, with the values that suit the model."""
    names = ["lr", "optimizer", "schedule", "warmup", "weight_decay", "label_smoothing"]
    if not (settings.batch_size or settings.batch_tokens):
        names.append("batch_tokens" if suited.batch_tokens else "batch_size")
    defaults = {name: getattr(suited, name) for name in names}
    if settings.optimizer and (settings.optimizer == "sgd") != (suited.optimizer == "sgd"):
        defaults |= _SGD if settings.optimizer == "sgd" else _ADAM
    # SGD's steps grow with the gradient, so clipping would cut the papers' rates down.
    is_sgd = (settings.optimizer or suited.optimizer) == "sgd"
    defaults["max_grad_norm"] = 0.0 if is_sgd else suited.max_grad_norm
    if settings.optimizer == "adam":  # its decay goes through the moments, and is far stronger
        defaults["weight_decay"] = 0.0
    missing = {name: value for name, value in defaults.items() if getattr(settings, name) is None}
    return replace(settings, **missing)


def _choose_sampler(
    settings: TrainingSettings, train: EncodedSplit, batch_size: int
) -> tuple[SeededSampler | TokenBatches, int]:
    """Return the order of the training data, and how many batches each process takes an epoch."""
    seed = settings.seed
    if settings.batch_tokens:
        batches = TokenBatches(
            train, settings.batch_tokens, seed, distributed.rank(), distributed.count()
        )
        return batches, len(batches)
    at_once, size = batch_size * distributed.count(), len(train.rows)
    sampler = SeededSampler(size, at_once * settings.accumulate, seed, train.lengths)
    return sampler, math.ceil(size / at_once)
