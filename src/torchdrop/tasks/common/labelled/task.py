"""The base of the text and image tasks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torchdrop.data.corpus import Corpus
from torchdrop.data.examples import Examples
from torchdrop.scoring.metrics import Metric
from torchdrop.tasks.base import DataSource, Task
from torchdrop.tasks.common.labelled.kinds import CLASSIFICATION, LabelKind
from torchdrop.tasks.common.labelled.reading import read_labelled
from torchdrop.tasks.outcomes import RowOutcome


class LabelledTask(Task):
    """A task with one label for each row. The label's kind gives it its name and its metrics."""

    input_flags: tuple[str, ...]
    """The flags that go with the modality, whatever the labels are."""

    def __init__(self, kind: LabelKind) -> None:
        self.kind, self.name, self.metrics = kind, kind.name, kind.metrics
        self.takes_unlabelled = kind is CLASSIFICATION
        self.flags = self.input_flags + kind.flags

    def read(self, source: DataSource) -> Corpus:
        return read_labelled(source)

    def with_columns(self, source: DataSource, inputs: Sequence[str], label: str) -> DataSource:
        named = replace(source, text=source.text or inputs, labels=source.labels or [label])
        if source.paths["train"].is_dir():
            return source
        # Without a header, columns are named by their positions.
        return named if named.train_table.has_header != label.isdecimal() else source

    def metrics_for(self, corpus: Corpus) -> tuple[Metric, ...]:
        return self.kind.metrics_for(corpus)

    def default_metric(self, corpus: Corpus) -> str:
        return self.kind.default_metric(corpus)

    def outcomes(
        self, corpus: Corpus, examples: Examples, answers: Mapping[str, Any]
    ) -> list[RowOutcome]:
        return self.kind.outcomes(corpus.classes or [], examples, answers)

    def decisions(
        self, corpus: Corpus, examples: Examples, answers: Mapping[str, Any]
    ) -> list[tuple[float, bool]]:
        return self.kind.decisions(answers) if "confidence" in answers else []
