"""Cuts words into a tokenizer's pieces, and long inputs into windows that a model can read."""

from __future__ import annotations

import unicodedata
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchdrop.tasks.common.tokenization import CHUNK

_MOST_OVERLAP = 128
_MANY_UNKNOWN = 0.1


class Window(NamedTuple):
    """One input of the model, with its special tokens."""

    input_ids: list[int]
    positions: list[int]
    """Where the words that this window tags have their first piece."""


class WindowCutter:
    """Makes windows of at most ``length`` tokens. Each word is tagged in exactly one of them.

    The windows of a long input overlap, and all have the full length. A word is tagged in the
    window where it is farther from the edge.
    """

    def __init__(self, tokenizer: Any, length: int) -> None:
        self.tokenizer, self.length = tokenizer, length
        sample = tokenizer("a", return_special_tokens_mask=True)
        ids, is_special = sample["input_ids"], sample["special_tokens_mask"]
        first = is_special.index(0)
        self.before, self.after = ids[:first], ids[first + is_special.count(0) :]
        self.room = length - len(self.before) - len(self.after)
        self.overlap = min(self.room // 2, _MOST_OVERLAP)
        # Byte-level tokenizers, such as RoBERTa's, keep the space as part of the next word.
        together, one, other = self._tokenize(["a b", "a", "b"])
        self.space = "" if together == one + other else " "
        known = tokenizer.unk_token_id
        self.unknown = tokenizer.pad_token_id if known is None else known
        """The token of a word that has no piece, such as a zero-width space."""

    def pieces(self, sentences: Sequence[Sequence[str]]) -> list[list[list[int]]]:
        """Return the pieces of each word in each sentence. Every word has at least one."""
        spaced = [[*words[:1], *(self.space + w for w in words[1:])] for words in sentences]
        distinct = list(set(chain.from_iterable(spaced)))
        ids: dict[str, list[int]] = {}
        for start in range(0, len(distinct), CHUNK):
            words = distinct[start : start + CHUNK]
            ids.update(zip(words, self._tokenize(words), strict=True))
        return [[ids[word] or [self.unknown] for word in words] for words in spaced]

    def unknown_notes(self, unknown: int, words: int) -> list[str]:
        """Say so if many words have the unknown token as their only piece."""
        if unknown <= _MANY_UNKNOWN * words:
            return []
        return [
            f"the model's tokenizer does not know {unknown:,} of the {words:,} words. Choose a "
            "--model for their language."
        ]

    def cut(self, pieces: list[list[int]]) -> list[Window]:
        """Return the windows of one sentence, given its `pieces`."""
        ids, room = list(chain.from_iterable(pieces)), self.room
        word_starts = list(accumulate(map(len, pieces), initial=0))
        last = max(0, len(ids) - room)
        starts = [*range(0, last, room - self.overlap), last]
        edges = [0, *((one + room + other) // 2 for one, other in pairwise(starts)), len(ids)]
        words = pairwise(bisect_left(word_starts, edge) for edge in edges)
        return [
            Window(
                [*self.before, *ids[start : start + room], *self.after],
                [at - start + len(self.before) for at in word_starts[first:end]],
            )
            for start, (first, end) in zip(starts, words, strict=True)
        ]

    def pad(self, rows: Sequence[list[int]]) -> dict[str, Tensor]:
        """Return the model's inputs for rows of ids, padded on the right."""
        return {
            "input_ids": pad_rows(rows, self.tokenizer.pad_token_id),
            "attention_mask": pad_rows([[1] * len(row) for row in rows], 0),
        }

    def _tokenize(self, words: list[str]) -> list[list[int]]:
        # A word such as "[SEP]" is the user's text, and no special token.
        options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
        composed = [unicodedata.normalize("NFC", word) for word in words]  # as in training files
        return list(self.tokenizer(composed, **options)["input_ids"])


def pad_rows(rows: Sequence[list[int]], value: int) -> Tensor:
    """Return rows of whole numbers as one tensor, padded on the right."""
    width = max(map(len, rows))
    return torch.tensor([row + [value] * (width - len(row)) for row in rows])


class JoinedWindows:
    """Hooks that let a model read rows in which several windows follow each other.

    The model gets each window as a row of its own, and the logits are joined again. So scoring
    sees one row for each sentence, however long, and an entity can cross from window to window.
    """

    def __init__(self, model: nn.Module, length: int) -> None:
        self._length = length
        self._is_filled: Tensor | None = None
        model.register_forward_pre_hook(self._separate, with_kwargs=True)
        model.register_forward_hook(self._join)

    def _separate(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        mask, shape = kwargs.get("attention_mask"), (-1, self._length)
        self._is_filled = None
        if mask is None or mask.shape[1] <= self._length:
            return None
        self._is_filled = is_filled = mask.unflatten(1, shape).bool().any(-1)
        names = kwargs.keys() & {"input_ids", "attention_mask", "labels"}
        return args, kwargs | {name: kwargs[name].unflatten(1, shape)[is_filled] for name in names}

    def _join(self, model: nn.Module, args: Any, output: Any) -> None:
        if self._is_filled is not None:
            logits = output.logits.new_zeros(*self._is_filled.shape, *output.logits.shape[1:])
            logits[self._is_filled] = output.logits
            output.logits = logits.flatten(1, 2)
