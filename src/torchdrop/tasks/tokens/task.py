"""The token classification task."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchdrop.data.corpus import Corpus
from torchdrop.data.examples import Examples
from torchdrop.data.formats import conll
from torchdrop.data.readers import file_ending
from torchdrop.data.table import Table, name_key
from torchdrop.errors import TorchdropError
from torchdrop.settings import TrainingSettings
from torchdrop.tasks.base import DataSource, InputsByRow, Task
from torchdrop.tasks.common.encoders import Encoder
from torchdrop.tasks.outcomes import RowOutcome
from torchdrop.tasks.tokens import columns, layouts, reading
from torchdrop.tasks.tokens.scoring import ENTITY_METRICS, entity_outcomes, sentence_decisions
from torchdrop.tasks.tokens.tags import list_labels, list_tags
from torchdrop.tasks.tokens.unlabelled import read_texts
from torchdrop.tasks.tokens.words import Sentence

if TYPE_CHECKING:
    from torchdrop.tasks.model import TaskModel
    from torchdrop.tasks.predictor import Predictor


class TokensTask(Task):
    name = "tokens"
    modality = "text"
    metrics = ENTITY_METRICS
    flags = ("max_length", "batch_tokens", "class_weight", "label_smoothing")
    hub_pipeline = "token-classification"
    counted = "entities"
    takes_unlabelled = True
    purpose = "tags words"
    example_model = "sentence-transformers/all-MiniLM-L6-v2"

    def recognises(self, source: DataSource) -> bool:
        path = source.paths["train"]
        if source.languages is not None or source.label_separator or len(source.labels) > 1:
            return False
        if file_ending(path) in conll.ENDINGS and path.is_file():
            return True
        with suppress(TorchdropError):
            if not source.as_written and not path.is_dir():
                return layouts.holds_entities(source.train_table, next(iter(source.labels), None))
        return False

    def reads_instead(self, source: DataSource) -> bool:
        """Whether the training file's content is for this task, whatever its ending."""
        path = source.paths["train"]
        with suppress(TorchdropError):
            if columns.is_text_file(path):
                return columns.is_conll(path)
            if not path.is_dir():
                table = columns.read_sentences(path, [*source.text, *source.labels])
                table, position, _ = self._choose_columns(table, source)
                words = table.columns[position]
                is_named = bool(source.text) or name_key(words.name) in conll.WORD_NAMES
                is_list = any(isinstance(cell, list) for cell in words.cells)
                return is_named and is_list and not table.has_word_rows
        return False

    def read(self, source: DataSource) -> Corpus:
        if len(source.text) > 1 or len(source.labels) > 1:
            raise TorchdropError(
                "--task tokens reads one column of words and one of tags: pass --text and --label "
                "once at most."
            )
        notes: list[str] = []
        splits, names = {}, {}
        for split, path in source.paths.items():
            table = columns.read_sentences(path, [*source.text, *source.labels])
            table, words, tags = self._choose_columns(table, source)
            names[split] = table.columns[words].name, table.columns[tags].name
            notes += table.notes
            splits[split] = reading.take_sentences(table, words, tags, notes, source.as_written)
        if source.classes is not None:
            classes = list(source.classes)
            splits = {n: reading.match_types(s, list_labels(classes)) for n, s in splits.items()}
        else:
            splits = splits if source.as_written else reading.merge_spellings(splits, notes)
            classes = list_tags(reading.list_entity_types(list(splits.values()), notes))
        text, label = names["train"]
        return Corpus(
            splits, self.name, self.modality, [text], label, classes, notes, reading.rarest_types
        )

    def table_of(self, source: DataSource) -> Table:
        table = columns.read_sentences(source.paths["train"], [*source.text, *source.labels])
        sentences = self._choose_columns(table, source)[0]
        return table if len(table) == len(sentences) else replace(sentences, as_written=None)

    @staticmethod
    def _choose_columns(table: Table, source: DataSource) -> tuple[Table, int, int]:
        text, label = (next(iter(named), None) for named in (source.text, source.labels))
        return columns.choose_columns(table, text, label, source.as_written)

    def read_unlabelled(
        self, path: Path, trained: Sequence[str], text: Sequence[str]
    ) -> tuple[Table, tuple[int, ...]]:
        table, position = read_texts(path, trained[0], text)
        return table, (position,)

    def arrange_inputs(self, table: Table, inputs: InputsByRow, notes: list[str]) -> InputsByRow:
        return {
            row: (cell if isinstance(cell, str) else Sentence.of(word or "" for word in cell),)
            for row, (cell,) in inputs.items()
        }

    def describe_data(self, corpus: Corpus) -> dict[str, str]:
        entities = reading.count_entities(corpus.splits["train"]).total()
        types = len(list_labels(corpus.classes or []))
        return {
            "Task": f"tokens, {types:,} entity type(s), {entities:,} entities to train on",
            "Columns": f"words {corpus.input_columns[0]!r}, tags {corpus.label_column!r}",
        }

    def outcomes(
        self, corpus: Corpus, examples: Examples, answers: Mapping[str, Any]
    ) -> list[RowOutcome]:
        return entity_outcomes(examples, answers)

    def decisions(
        self, corpus: Corpus, examples: Examples, answers: Mapping[str, Any]
    ) -> list[tuple[float, bool]]:
        return sentence_decisions(answers)

    def suggest_encoders(self, corpus: Corpus) -> tuple[Sequence[Encoder], str]:
        """Tagging is learnt by many updates, so a slower encoder must leave time for them."""
        (first, *others), reason = super().suggest_encoders(corpus)
        return [first, *(encoder._replace(is_large=True) for encoder in others)], reason

    def load_model(self, settings: TrainingSettings, corpus: Corpus) -> TaskModel:
        from torchdrop.tasks.tokens.model import TokensModel

        return TokensModel(settings, corpus)

    def load_predictor(self, folder: str, settings: Mapping[str, Any], trust: bool) -> Predictor:
        from torchdrop.tasks.tokens.predictor import TokensPredictor

        return TokensPredictor(folder, settings["max_length"], trust)
