"""What one fit works on: rows in memory, the user's choices, and a clock."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property

from torchdrop.data.corpus import Corpus
from torchdrop.data.examples import Examples
from torchdrop.data.sampling import assign_folds, stratified_order
from torchdrop.errors import TorchdropError
from torchdrop.settings import TrainingSettings
from torchdrop.study.budget import Clock
from torchdrop.tasks import registry
from torchdrop.tasks.common.encoders import Encoder
from torchdrop.tasks.metrics import choose_metric
from torchdrop.training.reporter import Reporter

FOLDS = 5
MOST_SCORED_ROWS = 1250
"""A file of up to so many rows is cross-validated whole, and a larger one on about 1,000."""
_FEWEST_ROWS = 10
_GRACE = 0.03


@dataclass
class Problem:
    """The input of ``fit_rows``.

    Attributes:
        corpus: ``train``, perhaps ``test`` and unlabelled rows. No choice is made on ``test``.
        settings: The training flags that the user gave. Their model, method and head are not read.
        models: The models that the user named. With none, the task suggests some.
        method: The method that the user gave, if any.
        probes: Whether a model starts from a linear head on its frozen features, where it can.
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
    probes: bool = True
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
        self.encoders = list(map(Encoder, dict.fromkeys(self.models))) or list(suggested)
        # The default metric depends on how even the eval classes are: here, all the rows'.
        held_out = replace(self.corpus, splits={"train": self.train, "eval": self.train})
        self.metric = choose_metric(held_out, self.settings.metric)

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
        """Whether its rows are texts with classes, on which fine-tuning was shown to help."""
        has_classes = self.corpus.task in ("classification", "multilabel")
        return has_classes and self.corpus.modality == "text"

    def folds(self, count: int = FOLDS) -> list[int]:
        """Return each training row's fold."""
        return assign_folds(self.corpus.strata_of(self.train), self.groups, count, self.split_seed)

    @property
    def grace(self) -> float:
        """The seconds by which a step may miss its deadline, before it is given up."""
        return _GRACE * self.clock.budget

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
            self.reporter.note(text)
