"""Loads a token classifier, and makes its batches."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING, AutoModelForTokenClassification

from torchdrop.data.corpus import Corpus
from torchdrop.data.examples import Examples
from torchdrop.settings import TrainingSettings
from torchdrop.tasks.common.defaults import TrainingDefaults
from torchdrop.tasks.common.labelled.heads import ClassificationHead
from torchdrop.tasks.common.loading import load_classifier
from torchdrop.tasks.common.tokenization import choose_max_length, load_tokenizer
from torchdrop.tasks.model import EncodedSplit, LossFn, TaskModel, head_input
from torchdrop.tasks.tokens.scoring import compare_entities, type_table
from torchdrop.tasks.tokens.windows import JoinedWindows, Window, WindowCutter, pad_rows
from torchdrop.tasks.tokens.words import WORD, find_words

Row = dict[str, list[int]]
_IGNORED = -100
_BATCH_TOKENS = 4096
_FEWEST_UPDATES = 150
_USAGE = '''\
from tokenizers import Regex, pre_tokenizers
from transformers import TokenClassificationPipeline, pipeline

WORD = r"{word}"
splitter = pre_tokenizers.Split(Regex(WORD), "removed", invert=True)


class WordTagger(TokenClassificationPipeline):
    """Keeps words such as U.S. and @name whole, since only a word's first piece has a tag."""

    def gather_pre_entities(self, text, *args, **kwargs):
        starts = {{start for _, (start, _) in splitter.pre_tokenize_str(text)}}
        pieces = super().gather_pre_entities(text, *args, **kwargs)
        for piece in pieces:
            piece["is_subword"] = starts.isdisjoint(range(piece["start"], piece["end"]))
        return pieces


folder = {folder!r}
predict = pipeline(
    "token-classification",
    model=folder{trust},
    pipeline_class=WordTagger,
    aggregation_strategy="first",
    stride={stride},
)
'''


class TokensModel(TaskModel):
    """A model that tags each word at its first piece. The other pieces have the label -100."""

    labels_tokens = True

    def __init__(self, settings: TrainingSettings, corpus: Corpus) -> None:
        name, trust = settings.model, settings.trust_remote_code
        self.tags = corpus.classes or []
        self.head = ClassificationHead(self.tags)
        self.model = load_classifier(
            name,
            AutoModelForTokenClassification,
            MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
            "words",
            self.head.config() | {"problem_type": None},
            trust,
        )
        self.processor = load_tokenizer(name, trust)
        config = self.model.config.get_text_config()
        config.pad_token_id = self.processor.pad_token_id
        length = choose_max_length(name, self.model, self.processor, settings.max_length)
        self.cutter = WindowCutter(self.processor, length)
        JoinedWindows(self.model, length)
        self._is_balanced = settings.class_weight is not None
        width = getattr(config, "hidden_size", 768)
        # A batch that is counted in rows has no bound on its size where a row has many windows.
        is_long = any(len(tags) > length for s in corpus.splits.values() for tags in s.targets)
        self.defaults = TrainingDefaults(
            lr=2e-4 if width <= 512 else 5e-5 if width <= 768 else 2e-5,
            epochs=3,
            batch_size=16,
            weight_decay=0.01,
            batch_tokens=_BATCH_TOKENS if is_long else None,
            fewest_updates=_FEWEST_UPDATES,
        )

    def resolved_settings(self) -> dict[str, Any]:
        return {"max_length": self.cutter.length}

    def encode(self, split: Examples, notes: list[str]) -> EncodedSplit:
        """A row holds all of a sentence's windows."""
        return _as_split(
            {name: [value for row in rows for value in row[name]] for name in rows[0]}
            for rows in self._windows(split, notes)
        )

    def training_rows(self, split: EncodedSplit) -> EncodedSplit:
        """In training each window is a row."""
        windows = chain.from_iterable(map(self._separated, split.rows))
        return _as_split(window for window in windows if max(window["labels"]) >= 0)

    def _separated(self, row: Row) -> list[Row]:
        size = self.cutter.length
        starts = range(0, len(row["labels"]), size)
        return [{name: row[name][start : start + size] for name in row} for start in starts]

    def encode_unlabelled(
        self,
        inputs: Sequence[tuple[Any, ...]],
        path: Path,
        notes: list[str],
        numbers: Sequence[int] | None = None,
    ) -> EncodedSplit:
        split = Examples(path, list(inputs), [None] * len(inputs), list(numbers or ()))
        return _as_split(chain.from_iterable(self._windows(split, notes)))

    def _windows(self, split: Examples, notes: list[str]) -> list[list[Row]]:
        """Return the windows of each sentence, with their labels."""
        words = [[word.text for word in find_words(text)] for (text,) in split.inputs]
        pieces, sentences = self.cutter.pieces(words), []
        for some, tags in zip(pieces, split.targets, strict=True):
            labels = iter(self.head.encode(tags or [None] * len(some)))
            sentences.append([_labelled(window, labels) for window in self.cutter.cut(some)])
        unknown = sum(word == [self.cutter.unknown] for some in pieces for word in some)
        found = self.cutter.unknown_notes(unknown, sum(map(len, words)))
        notes += [f"{split.path}: {note}" for note in found]
        if long := sum(len(rows) > 1 for rows in sentences):
            notes.append(
                f"{split.path}: {long:,} row(s) are longer than {self.cutter.length} tokens, and "
                "are read in overlapping windows."
            )
        return sentences

    def collate(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        batch = self.cutter.pad([row["input_ids"] for row in rows])
        for name in rows[0].keys() - batch.keys():
            batch[name] = pad_rows([row[name] for row in rows], _IGNORED)
        return batch

    def loss_fn(self, train: Examples, balanced: bool, smoothing: float) -> LossFn | None:
        return self.head.loss_fn(list(chain.from_iterable(train.targets)), balanced, smoothing)

    def answers(self, prediction: Any, split: EncodedSplit) -> dict[str, Any]:
        return compare_entities(prediction.predictions, prediction.label_ids, self.tags)

    def result_fields(self, answers: dict[str, Any]) -> dict[str, Any]:
        return {"per_class": type_table(answers, self.tags)}

    def probe_problem(self) -> str | None:
        return None

    def embed(self, rows: list[dict[str, Any]]) -> Sequence[Tensor]:
        """Return the features of each word's first piece."""
        windows = list(chain.from_iterable(map(self._separated, rows)))
        is_word = pad_rows([window["labels"] for window in windows], _IGNORED) != _IGNORED
        words = head_input(self.model, self.model_inputs(windows))[is_word]
        return words.split([sum(label != _IGNORED for label in row["labels"]) for row in rows])

    def probe_labels(self, train: Examples) -> tuple[Tensor, Tensor | None]:
        tags = list(chain.from_iterable(train.targets))
        weights = self.head.balancing_weights(tags) if self._is_balanced else None
        return torch.tensor(self.head.encode(tags)), weights

    def usage(self, folder: str) -> str:
        stride, trust = self.cutter.overlap, self.trust_argument()
        return _USAGE.format(word=WORD, folder=folder, stride=stride, trust=trust)


def _labelled(window: Window, labels: Iterator[int]) -> Row:
    """Return a window as a row. It takes as many of ``labels`` as it has words."""
    row = [_IGNORED] * len(window.input_ids)
    for position in window.positions:
        row[position] = next(labels)
    return {"input_ids": window.input_ids, "labels": row}


def _as_split(rows: Iterable[Row]) -> EncodedSplit:
    rows = list(rows)
    return EncodedSplit(rows, [len(row["input_ids"]) for row in rows])
