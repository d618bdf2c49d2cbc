"""The interface of a task: everything that the rest of torchdrop needs to know about it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchdrop.data.corpus import Corpus
from torchdrop.data.examples import Examples
from torchdrop.data.readers import read_table
from torchdrop.data.table import Table
from torchdrop.data.unlabelled import read_unlabelled
from torchdrop.scoring.metrics import Metric
from torchdrop.settings import Settings, TrainingSettings
from torchdrop.tasks.common import encoders
from torchdrop.tasks.common.encoders import Encoder
from torchdrop.tasks.common.language import is_english
from torchdrop.tasks.outcomes import RowOutcome

if TYPE_CHECKING:
    from torchdrop.tasks.model import TaskModel
    from torchdrop.tasks.predictor import Predictor

InputsByRow = dict[int, tuple[Any, ...]]
"""The input cells of a table's rows, by each row's position."""


@dataclass(frozen=True)
class DataSource:
    """The files of a run, and the flags that say how to read them."""

    paths: dict[str, Path]
    """The file or folder of each split, with ``train`` first."""
    text: Sequence[str] = ()
    labels: Sequence[str] = ()
    task: str | None = None
    languages: tuple[str, str] | None = None
    label_separator: str | None = None
    decimal_mark: str | None = None
    as_written: bool = False
    classes: Sequence[str] | None = None
    """Those of a saved model, if the rows are read for it. Any other label is then refused."""

    @cached_property
    def train_table(self) -> Table:
        """The training file as a table, which is read once however many tasks look at it."""
        return read_table(self.paths["train"], [*self.text, *self.labels])


class Task(ABC):
    """One thing that a model can be trained to do, such as text regression.

    Mistakes in a command are found before torch and transformers are imported, which takes seconds.
    So a subclass imports its model and its predictor only inside the methods that load them.
    """

    name: str
    """The value of ``--task``."""
    modality: str
    """The kind of input. Results store it with ``name``, and the two identify the task."""
    metrics: tuple[Metric, ...]
    flags: tuple[str, ...] = ()
    """The fields of ``Settings`` that this task reads, and that tasks without them refuse."""
    built_in_models: tuple[str, ...] = ()
    """The names, under ``scratch/``, of the models that it trains from random weights."""
    purpose: str
    """What its models do, as an error words it: ``"reads images"``."""
    example_model: str
    """The ``--model`` that an error suggests."""
    hub_pipeline: str | None = None
    """The name of transformers' pipeline for its models, for the model card."""
    counted = "rows"
    """What its table of classes counts."""
    takes_unlabelled = False
    """Whether its models can learn from rows without labels."""
    reference_name: str | None = None
    """The name of the classical baseline that ``reference_answers`` runs, if there is one."""

    def __str__(self) -> str:
        return f"{self.modality} {self.name}"

    def recognises(self, source: DataSource) -> bool:
        """Whether this task is meant, where ``--task`` is not given."""
        return False

    def reads_instead(self, source: DataSource) -> bool:
        """Whether this task can read files that the default task has refused."""
        return False

    @abstractmethod
    def read(self, source: DataSource) -> Corpus:
        """Read the splits. The corpus names its task, which may be another that shares a reader."""

    def with_columns(self, source: DataSource, inputs: Sequence[str], label: str) -> DataSource:
        """Name the columns that a model was trained on, where ``source`` leaves them open."""
        return source

    def table_of(self, source: DataSource) -> Table:
        """Return the table that the training rows are taken from, with all its columns."""
        return source.train_table

    def check_data(self, corpus: Corpus, settings: Settings) -> None:  # noqa: B027 (optional)
        """Raise a ``TorchdropError`` if the data cannot be used without some flag."""

    def read_unlabelled(
        self, path: Path, trained: Sequence[str], text: Sequence[str]
    ) -> tuple[Table, tuple[int, ...]]:
        """Read rows that need no label. Return the table and the positions of its input columns.

        ``trained`` names the input columns of the training file, and ``text`` overrides them.
        """
        return read_unlabelled(path, trained, False, text)

    def arrange_inputs(self, table: Table, inputs: InputsByRow, notes: list[str]) -> InputsByRow:
        """Return the inputs that the model can read, in the form in which it reads them."""
        return inputs

    def metrics_for(self, corpus: Corpus) -> tuple[Metric, ...]:
        """Return the metrics that are defined on this data."""
        return self.metrics

    def default_metric(self, corpus: Corpus) -> str:
        """Return the name of the leading metric, where ``--metric`` is not given."""
        return self.metrics[0].name

    def suggest_encoders(self, corpus: Corpus) -> tuple[Sequence[Encoder], str]:
        """Return the models that ``fit`` chooses among, cheapest first, and a sentence on why."""
        if is_english(corpus.splits["train"]):
            return encoders.ENGLISH, "The text looks English."
        return encoders.MULTILINGUAL, "The text does not look English."

    def reference_answers(self, corpus: Corpus) -> dict[str, Any]:
        """Train the classical baseline on ``train``, and return its answers on ``eval``."""
        raise NotImplementedError(f"{self} has no classical baseline.")

    def describe_data(self, corpus: Corpus) -> dict[str, str]:
        """Return the lines that say what was read, by their topic."""
        classes = f", {len(corpus.classes):,} classes" if corpus.classes else ""
        inputs = " + ".join(map(repr, corpus.input_columns))
        return {
            "Task": f"{self}{classes}",
            "Columns": f"{self.modality} {inputs}, label {corpus.label_column!r}",
        }

    def describe_settings(self, settings: TrainingSettings) -> dict[str, str]:
        """Return the lines that show this task's own settings before training, by their topic."""
        return {}

    def describe_result(self, result: Mapping[str, Any]) -> dict[str, str]:
        """Return the lines that follow a finished run's scores, by their topic."""
        return {}

    def outcomes(
        self, corpus: Corpus, examples: Examples, answers: Mapping[str, Any]
    ) -> list[RowOutcome]:
        """Return the model's answers beside the true ones. Without any, a report lists no mistakes.

        ``answers`` is what ``TaskModel.answers`` returned for ``examples``, in the same order.
        """
        return []

    def decisions(
        self, corpus: Corpus, examples: Examples, answers: Mapping[str, Any]
    ) -> list[tuple[float, bool]]:
        """Return each confidence that ``--abstain-below`` tests, and if its answer is right."""
        return [
            (outcome.confidence, outcome.predicted == outcome.truth)
            for outcome in self.outcomes(corpus, examples, answers)
            if outcome.predicted is not None and outcome.confidence is not None
        ]

    @abstractmethod
    def load_model(self, settings: TrainingSettings, corpus: Corpus) -> TaskModel:
        """Load or build ``settings.model`` for training on this corpus."""

    def build_without_data(self, name: str) -> Any:
        """Build one of ``built_in_models`` with typical sizes, for ``torchdrop inspect``."""
        raise NotImplementedError(f"{type(self).__name__} cannot build {name} without data.")

    @abstractmethod
    def load_predictor(self, folder: str, settings: Mapping[str, Any], trust: bool) -> Predictor:
        """Load a saved model for prediction.

        Args:
            folder: What ``TaskModel.save`` wrote.
            settings: The run's stored settings, with the flags of ``predict`` in place of theirs.
            trust: Whether the model may run code of its own.
        """
