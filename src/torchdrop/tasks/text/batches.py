"""Tokenises rows of texts, and pads them into batches, for training and for prediction."""

from __future__ import annotations

import unicodedata
from array import array
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from tokenizers import normalizers

from torchdrop.errors import TorchdropError
from torchdrop.tasks.common.tokenization import CHUNK, TokenCounts

Row = tuple[str, ...]
_CHARACTERS_AT_ONCE = 500_000


class TokenRows:
    """Tokenised rows, in flat arrays. A row holds the tokens of one text, or of two."""

    labels: Any = None

    def __init__(self, texts_a_row: int) -> None:
        self._texts_a_row = texts_a_row
        self._tokens: dict[str, array[int]] = {}
        self._starts = array("q", [0])

    def add_text(self, tokens: dict[str, list[int]]) -> None:
        for name, values in tokens.items():
            self._tokens.setdefault(name, array("i")).extend(values)
        self._starts.append(len(self._tokens["input_ids"]))

    def lengths(self) -> list[int]:
        """Return the number of tokens that each row takes in a batch of its own."""
        longest = np.diff(self._starts).reshape(-1, self._texts_a_row).max(1)
        return (longest * self._texts_a_row).tolist()

    def __len__(self) -> int:
        return (len(self._starts) - 1) // self._texts_a_row

    def __getitem__(self, row: int) -> dict[str, Any]:
        first = range(len(self))[row] * self._texts_a_row
        spans = [slice(*self._starts[i : i + 2]) for i in range(first, first + self._texts_a_row)]
        found = {name: [flat[span] for span in spans] for name, flat in self._tokens.items()}
        return found if self.labels is None else found | {"labels": self.labels[row]}


class ShortenedRows:
    """Rows whose texts lack their middle, where they have more than ``most`` tokens."""

    def __init__(self, rows: Any, most: int) -> None:
        self._rows, self._half = rows, most // 2

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, row: int) -> dict[str, Any]:
        whole, half = self._rows[row], self._half
        return whole | {
            name: [text[:half] + text[half:][-half:] for text in texts]
            for name, texts in whole.items()
            if name != "labels"
        }


class TextBatches:
    """Turns rows into a model's inputs.

    Args:
        config: The model's. Models of earlier releases lack some of its entries.
        joined: Whether a row's columns are one document.
    """

    def __init__(self, tokenizer: Any, config: Any, joined: bool) -> None:
        self.tokenizer, self.joined = tokenizer, joined
        self.prefix = getattr(config, "text_prefix", "")
        """Goes before each text, or once before a document."""
        self.apart = getattr(config, "pairs_apart", False)
        """Whether the two texts of a row are encoded alone, in the shape (rows, 2, tokens)."""

    def encode(self, inputs: Sequence[Row], counts: TokenCounts) -> TokenRows:
        """Tokenise rows, and add to ``counts`` what was found."""
        rows = TokenRows(2 if self.apart else 1)
        names = ["input_ids"] if self.apart else ["input_ids", "token_type_ids"]
        for chunk in _chunks(inputs):
            for tokens, is_cut in self._tokenize(chunk):
                rows.add_text({name: tokens[name] for name in names if name in tokens})
                counts.add(tokens["input_ids"], is_cut)
        return rows

    def collate(self, rows: Sequence[dict[str, Any]]) -> dict[str, torch.Tensor]:
        """Pad some of the rows that ``encode`` returned."""
        lengths = np.array([[len(text) for text in row["input_ids"]] for row in rows])
        mask = np.arange(max(1, lengths.max())) < lengths[..., None]
        if self.tokenizer.padding_side == "left":
            mask = mask[..., ::-1]
        mask = mask if self.apart else mask[:, 0]
        batch = {"attention_mask": mask.astype(np.int64)}
        fill = {
            "input_ids": self.tokenizer.pad_token_id,
            "token_type_ids": self.tokenizer.pad_token_type_id,
        }
        for name in (name for name in fill if name in rows[0]):
            batch[name] = np.full(mask.shape, fill[name], np.int64)
            batch[name][mask] = np.concatenate([text for row in rows for text in row[name]])
        if "labels" in rows[0]:
            batch["labels"] = np.array([row["labels"] for row in rows])
        return {name: torch.from_numpy(batch[name]) for name in (*fill, *batch) if name in batch}

    def _tokenize(self, rows: Sequence[Row]) -> Iterator[tuple[dict[str, list[int]], bool]]:
        """Yield the tokens of each input of the encoder, and whether it was cut."""
        tokenizer, prefix = self.tokenizer, self.prefix
        # macOS writes an accent as a character of its own, which many tokenizers do not expect.
        rows = [tuple(unicodedata.normalize("NFC", text) for text in row) for row in rows]
        if self.joined:
            columns = [[prefix + "\n".join(filter(None, row)) for row in rows]]
        elif self.apart:
            columns = [[prefix + text for row in rows for text in row]]
        else:
            columns = [[prefix + text for text in column] for column in zip(*rows, strict=True)]
        # A tokenizer that cuts a pair keeps every piece of one text with every piece of the other.
        whole = tokenizer(*columns, return_attention_mask=False, verbose=False)
        for i, ids in enumerate(whole["input_ids"]):
            tokens = {name: values[i] for name, values in whole.items()}
            is_cut = len(ids) > tokenizer.model_max_length
            if is_cut and self.joined:
                tokens = tokenizer(prefix + join(tokenizer, prefix, rows[i]), truncation=True)
            elif is_cut and tokenizer.is_fast:
                kept = _kept_positions(tokenizer, whole.sequence_ids(i))
                tokens = {name: [values[j] for j in kept] for name, values in tokens.items()}
            elif is_cut:
                tokens = tokenizer(*(column[i] for column in columns), truncation=True)
            yield tokens, is_cut


def adapt_tokenizer(tokenizer: Any, model: Any) -> None:
    """Make a tokenizer pad and fold case as a text classifier needs it to."""
    # XLNet's head reads the last position, which must not be padding.
    if getattr(getattr(model, "sequence_summary", None), "summary_type", None) == "last":
        tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "left"
    # Most tokenizers build their normalizer anew when they load, so this cannot be saved.
    if getattr(model.config, "lower_case", False):
        if not tokenizer.is_fast:
            raise TorchdropError(
                f"The model asks for lower case, which its {type(tokenizer).__name__} cannot "
                "apply. Choose another --model, or pass --features pooled."
            )
        backend = tokenizer.backend_tokenizer
        steps = [normalizers.Lowercase(), backend.normalizer]
        backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])


def prompt_length(tokenizer: Any, prefix: str) -> int:
    """Return how many tokens come before a text that follows ``prefix``, or 0 without one."""
    ids = tokenizer(prefix).input_ids if prefix else []
    return len(ids) - (ids[-1] in tokenizer.all_special_ids) if ids else 0


def window_ends(tokenizer: Any, prefix: str) -> list[int]:
    """Return how many tokens stand before and after every text."""
    is_special = tokenizer("a", return_special_tokens_mask=True)["special_tokens_mask"]
    return [prompt_length(tokenizer, prefix) or is_special.index(0), is_special[::-1].index(0)]


# The model card shows this function's source, so it uses nothing else of this package.
def join(tokenizer: Any, prefix: str, row: Sequence[str]) -> str:
    """Join a row's texts. If they are too long, the longest are cut to equal shares."""
    texts, room = [text for text in row if text], tokenizer.model_max_length
    if len(tokenizer(prefix + "\n".join(texts), verbose=False).input_ids) > room:
        pieces = [tokenizer.tokenize(text, verbose=False) for text in texts]
        room -= len(tokenizer(prefix + "\n" * (len(texts) - 1)).input_ids)
        for done, i in enumerate(sorted(range(len(texts)), key=lambda i: len(pieces[i]))):
            kept = pieces[i][: max(1, room // (len(texts) - done))]
            room -= len(kept)
            if kept != pieces[i]:
                texts[i] = tokenizer.convert_tokens_to_string(kept)
    return "\n".join(texts)


def _kept_positions(tokenizer: Any, texts: list[int | None]) -> list[int]:
    """Return the positions that ``truncation=True`` keeps, given the text of each token."""
    special, first, second = ([i for i, t in enumerate(texts) if t == n] for n in (None, 0, 1))
    shorter, longer = sorted((first, second), key=len)
    room = tokenizer.model_max_length - len(special)
    if tokenizer.truncation_side == "left":
        shorter, longer = shorter[::-1], longer[::-1]
    shorter = shorter[: room // 2]
    return sorted(special + shorter + longer[: room - len(shorter)])


def _chunks(rows: Sequence[Row]) -> Iterator[Sequence[Row]]:
    """Divide rows into parts that take little memory while they are tokenised."""
    start, characters = 0, 0
    for end, row in enumerate(rows, 1):
        characters += sum(map(len, row))
        if characters > _CHARACTERS_AT_ONCE or end in (start + CHUNK, len(rows)):
            yield rows[start:end]
            start, characters = end, 0
