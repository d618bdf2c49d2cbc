"""Finds the labels that are one class in several spellings, such as Spam and spam."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter, defaultdict

_MOST_NOTES = 5
_MOST_SINGLE_LETTERS = 10
"""Among more classes than this, A and a are two letters of an alphabet."""


def _key(name: str) -> str:
    plain = unicodedata.normalize("NFKC", name).casefold().rstrip(".,;:").strip("'\"")
    # Between letters alone, since A- is a grade and 1-2 a range.
    return re.sub(r"(?<=[^\W\d_])[\s_-]+(?=[^\W\d_])", " ", " ".join(plain.split())) or name


def usual_spellings(counts: Counter[str], notes: list[str]) -> dict[str, str]:
    """Map each label that differs from a commoner one only in case or spacing to that one."""
    alike: dict[str, list[str]] = defaultdict(list)
    for name in sorted(counts, key=lambda name: (-counts[name], name)):
        if len(name) > 1 or len(counts) <= _MOST_SINGLE_LETTERS:
            alike[_key(name)].append(name)
    usual = {other: first for first, *others in alike.values() for other in others}
    said = [f"{other!r} as {first!r}" for other, first in usual.items()]
    if said:
        more = f", and {len(said) - _MOST_NOTES:,} more" if len(said) > _MOST_NOTES else ""
        notes.append(
            f"Read the label {', '.join(said[:_MOST_NOTES])}{more}. --as-written keeps them apart."
        )
    return usual
