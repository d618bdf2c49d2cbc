"""Joins text that another tool has split into subwords, so that BLEU counts whole words."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

_Join = Callable[[str], str]


def _from_bytes(text: str) -> str:
    from tokenizers.decoders import ByteLevel

    return ByteLevel().decode(text.split()).strip()


# The sign of each tool, the share of lines that must have it, and what undoes it.
_SCHEMES: dict[str, tuple[re.Pattern[str], float, _Join]] = {
    "@@": (re.compile(r"[^\s@]@@ \S"), 0.01, lambda text: re.sub(r"@@( |$)", "", text)),
    "\u2581": (
        re.compile(r"^\u2581"),
        0.5,
        lambda text: text.replace(" ", "").replace("\u2581", " ").strip(),
    ),
    "\uffed": (re.compile("\uffed"), 0.01, lambda text: re.sub(" ?\uffed ?", "", text)),
    "\u0120": (re.compile(" \u0120"), 0.5, _from_bytes),
    "</w>": (
        re.compile("</w>$"),
        0.5,
        lambda text: text.replace(" ", "").replace("</w>", " ").strip(),
    ),
    "##": (re.compile(r"\w ##\w"), 0.05, lambda text: re.sub(r" ##(?=\S)", "", text)),
}


def find_scheme(texts: Sequence[str]) -> tuple[str, _Join] | None:
    """Return the mark with which the texts are split, and the function that joins one."""
    for mark, (sign, share, join) in _SCHEMES.items():
        if sum(mark in text and bool(sign.search(text)) for text in texts) > share * len(texts):
            return mark, join
    return None
