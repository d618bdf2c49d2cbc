"""Finds the words of a text, and their place in it."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

_LETTERS = r"[\w&&[^\p{Han}\p{Hiragana}\p{Katakana}]]+"
WORD = "|".join(
    (
        r"https?://\S*[^\s.,;:!?)]",
        r"(?:[A-Za-z]\.){2,}",  # U.S.
        r"['\x{2019}][sS]\b",
        rf"[@#]?{_LETTERS}(?:(?:[-&]|['\x{{2019}}](?![sS]\b)|(?<=\d)[.,](?=\d)){_LETTERS})*",
        r"\S",
    )
)
"""Matches a word as tagged corpora split them, in the syntax of `tokenizers`' expressions.

In Chinese and Japanese, which put no space between words, each character is a word.
"""


class Word(NamedTuple):
    """A word, which is ``text[start:end]`` of the text that it is in."""

    text: str
    start: int
    end: int


class Sentence(str):
    """A text that the user has split into words already. As a string, spaces join them."""

    words: tuple[str, ...]

    @classmethod
    def of(cls, words: Iterable[str]) -> Sentence:
        words = tuple(words)
        sentence = cls(" ".join(words))
        sentence.words = words
        return sentence


def find_words(text: str) -> list[Word]:
    """Return the words of a `Sentence` as they were given, or split any other text."""
    if not isinstance(text, Sentence):
        return [Word(word, *place) for word, place in _splitter().pre_tokenize_str(text)]
    starts = accumulate((len(word) + 1 for word in text.words), initial=0)
    return [Word(word, at, at + len(word)) for word, at in zip(text.words, starts, strict=False)]


@cache
def _splitter() -> Any:
    # Python's own \w leaves out combining marks, and so would cut Hindi words apart.
    from tokenizers import Regex, pre_tokenizers

    return pre_tokenizers.Split(Regex(WORD), "removed", invert=True)
