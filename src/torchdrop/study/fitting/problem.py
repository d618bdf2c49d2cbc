"""What one fit works on: rows in memory, the user's choices, and a clock."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

from torchdrop.data.corpus import Corpus
from torchdrop.data.examples import Examples
from torchdrop.data.sampling import assign_folds, stratified_order
from torchdrop.errors import TorchdropError
from torchdrop.settings import Head, TrainingSettings
from torchdrop.study.budget import Clock
from torchdrop.tasks import registry
from torchdrop.tasks.common.encoders import ENGLISH, Encoder
from torchdrop.training.inputs import resolve_metric
from torchdrop.training.reporter import Reporter

FOLDS = 5
MOST_SCORED_ROWS = 1250
"""A file of up to so many rows is cross-validated whole, and a larger one on about 1,000."""
_FEWEST_ROWS = 10
_MOST_FOLDS_DEALT = 50
_GRACE = 0.03


@dataclass
class Problem:
    """The input of ``fit_rows``.

    Attributes:
        corpus: ``train``, perhaps ``test`` and unlabelled rows. No choice is made on ``test``.
        settings: The training flags that the user gave. Their model, method and head are not read.
        models: The models that the user named. With none, the task suggests some.
        method: The method that the user gave, if any.
        head: The head that the user gave. By default, a probe where the model can have one.
        split_seed: Chooses the folds.
        notes: What the user should know, once each.

    Raises:
        TorchdropError: If the rows are too few, or do not suit a setting.
    """

    corpus: Corpus
    settings: TrainingSettings
    clock: Clock
    reporter: Reporter
    models: tuple[str, ...] = ()
    method: str | None = None
    head: Head | None = None
    fine_tune: bool = True
    split_seed: int = 0
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.task = registry.task_of(self.corpus)
        if len(self.train) < _FEWEST_ROWS or len(set(self.groups)) < FOLDS:
            raise TorchdropError(
                f"fit needs at least {_FEWEST_ROWS} labelled rows, to hold some out, and {FOLDS} "
                f"that are not copies of each other. It has {len(self.train)} and "
                f"{len(set(self.groups))}. Label more rows."
            )
        if self.corpus.unlabelled and not self.task.takes_unlabelled:
            raise TorchdropError(
                "Rows without labels help only where each row or token has one class, and this "
                f"task is {self.task}. Leave out --unlabelled."
            )
        for model in self.models:
            registry.check_model(self.task, model)
        suggested, self.model_reason = self.task.suggest_encoders(self.corpus)
        prefixes = {encoder.name: encoder.prefix for encoder in (*ENGLISH, *suggested)}
        named = [Encoder(name, prefix=prefixes.get(name)) for name in dict.fromkeys(self.models)]
        self.encoders = named or list(suggested)
        self.metric = str(resolve_metric(self.settings, self.corpus).metric)

    @property
    def train(self) -> Examples:
        return self.corpus.splits["train"]

    @property
    def groups(self) -> list[int]:
        """A number for each training row, which its copies share."""
        return self.corpus.train_groups

    @cached_property
    def order(self) -> list[int]:
        """The training rows, ordered so that any start is a stratified sample with every fold."""
        order = stratified_order(self.corpus.strata_of(self.train), self.split_seed)
        firsts = set(map(self.folds().index, range(FOLDS)))
        return sorted(order, key=lambda row: row not in firsts)

    @property
    def has_fixed_length(self) -> bool:
        return bool(self.settings.epochs or self.settings.max_steps)

    @property
    def is_like_the_benchmark(self) -> bool:
        """Whether its rows are texts with one class each, on which fine-tuning usually helps."""
        return (self.corpus.modality, self.corpus.task) == ("text", "classification")

    def folds(self, count: int = FOLDS) -> list[int]:
        """Return each training row's fold. Of very many folds, only the first tenth are dealt."""
        strata, groups, seed = self.corpus.strata_of(self.train), self.groups, self.split_seed
        if count <= _MOST_FOLDS_DEALT:
            return assign_folds(strata, groups, count, seed)
        rows = [row for row, part in enumerate(self.folds(10)) if part == 0]
        own = assign_folds([strata[r] for r in rows], [groups[r] for r in rows], count // 10, seed)
        dealt = dict(zip(rows, own, strict=True))
        return [dealt.get(row, count) for row in range(len(groups))]

    @cached_property
    def most_test_seconds(self) -> float:
        """The most that scoring the test rows may take: half of this command's time."""
        return self.clock.left / 2

    @property
    def grace(self) -> float:
        """The seconds by which a step may miss its deadline, before it is given up."""
        return _GRACE * self.clock.budget

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
            self.reporter.note(text)
