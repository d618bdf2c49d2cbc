"""Tokenizers, and how many tokens a model reads."""

from __future__ import annotations

from typing import Any

from transformers import AutoTokenizer

from torchdrop.errors import TorchdropError
from torchdrop.tasks.common.hub import local_folder
from torchdrop.tasks.common.loading import load_config, loading

CHUNK = 10_000
"""Texts tokenised at a time, which bounds the memory that it takes."""
_DEFAULT_MAX_LENGTH = 512
_NO_LIMIT = 10**9
_MANY_UNKNOWN = 0.05


def unknown_note(tokenizer: Any, unknown: int, total: int) -> str | None:
    """Say so if many of ``total`` tokens are the tokenizer's unknown token."""
    # Some tokenizers also use that token to end a text.
    if unknown <= _MANY_UNKNOWN * total or tokenizer.unk_token_id == tokenizer.eos_token_id:
        return None
    return (
        f"{unknown:,} of {total:,} tokens are unknown to the model's tokenizer. Choose a --model "
        "for this language."
    )


class TokenCounts:
    """Counts the texts that were cut or read in windows, and the tokens that were not known."""

    def __init__(self, tokenizer: Any, window: int | None = None) -> None:
        self._tokenizer, self._unknown_id, self._window = tokenizer, tokenizer.unk_token_id, window
        self.cut = self._long = self._unknown = self._total = 0

    def add(self, ids: list[int], is_cut: bool) -> None:
        self.cut += is_cut
        self._long += len(ids) > (self._window or _NO_LIMIT)
        self._unknown += ids.count(self._unknown_id)
        self._total += len(ids)

    def notes(self) -> list[str]:
        notes = [
            self._long and f"read {self._long:,} text(s) in windows of {self._window} tokens.",
            self.cut and f"cut {self.cut:,} text(s) to {self._tokenizer.model_max_length} tokens.",
            unknown_note(self._tokenizer, self._unknown, self._total),
        ]
        return [note for note in notes if note]


def choose_max_length(
    name: str,
    model: Any,
    tokenizer: Any,
    wanted: int | None,
    *,
    pairs: bool = False,
    prefix: str = "",
    is_declared: bool = False,
) -> int:
    """Choose the most tokens in a row, and set it on the tokenizer so that it is saved.

    Args:
        is_declared: Whether the tokenizer's own length is the default, even if it is long.
    """
    limit = position_limit(model)
    each = len(tokenizer.tokenize(prefix)) + 1
    least = tokenizer.num_special_tokens_to_add(pair=pairs) + each * (1 + pairs)
    if wanted is None:
        own = min(tokenizer.model_max_length, limit or _NO_LIMIT)
        wanted = own if is_declared and own < _NO_LIMIT else min(own, _DEFAULT_MAX_LENGTH)
    if wanted < least:
        way_out = f"use {least} or more" + (", or a shorter --prefix" if prefix else "")
        raise TorchdropError(f"--max-length {wanted} leaves no room for text: {way_out}.")
    if limit and wanted > limit:
        raise TorchdropError(f"--max-length is {wanted}, but {name} reads {limit} tokens at most.")
    tokenizer.model_max_length = wanted
    return wanted


def load_tokenizer(name: str, trust: bool) -> Any:
    folder, config = local_folder(name, trust), load_config(name, trust)
    with loading(name):
        # Padding on the left would move a row's positions by what else is in its batch.
        tokenizer: Any = AutoTokenizer.from_pretrained(
            folder, config=config, padding_side="right", trust_remote_code=trust
        )
    # Without its files, a tokenizer still loads, and turns every word into the unknown token.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise TorchdropError(
            f"The model {name!r} has no tokenizer files. Save its tokenizer there."
        )
    if tokenizer.pad_token is None:
        if tokenizer.eos_token is None:
            raise TorchdropError(f"The tokenizer of {name!r} has no token to pad with.")
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def position_limit(model: Any) -> int | None:
    """Return the most tokens that a model has positions for, or None if it has no limit."""
    for path, module in model.named_modules():
        # RoBERTa counts positions from just after its padding index.
        if path.endswith("position_embeddings") and getattr(module, "padding_idx", None):
            return int(module.weight.shape[0] - module.padding_idx - 1)
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return limit if limit and limit > 0 else None
