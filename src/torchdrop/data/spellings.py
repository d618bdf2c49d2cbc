"""Finds the labels that are one class in several spellings, such as Spam and spam."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from torchdrop.errors import TorchdropError, suggest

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


def known_spellings(
    rows: Sequence[Sequence[str]], classes: Sequence[str], where: Callable[[int], str]
) -> dict[str, str]:
    """Map each of the rows' labels to the class of a saved model that it names.

    Raises:
        TorchdropError: If a label names none of them.
    """
    found = {name: match for name, match in match_names(rows, classes).items() if match is not None}
    if unknown := [(row, n) for row, names in enumerate(rows) for n in names if n not in found]:
        row, name = unknown[0]
        raise TorchdropError(
            f"{where(row)}: the model never saw the label {name!r}.{suggest(name, classes)} "
            f"{len({row for row, _ in unknown}):,} row(s) have such a label. Rename or remove it, "
            "or fit again with rows of it."
        )
    return found


def match_names(rows: Sequence[Sequence[str]], classes: Sequence[str]) -> dict[str, str | None]:
    """Map each label to its class, or to None. Case, spacing and a final ``.0`` may differ."""

    def key(name: str) -> str:
        return re.sub(r"^([+-]?\d+)[.,]0{1,2}$", r"\1", _key(name))

    exact, counts = set(classes), Counter(map(key, classes))
    alike = {key(name): name for name in classes if counts[key(name)] == 1}
    names = {name for names in rows for name in names}
    return {name: name if name in exact else alike.get(key(name)) for name in names}
