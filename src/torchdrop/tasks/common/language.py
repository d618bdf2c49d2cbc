"""Tells English text from other text, to choose a model for it."""

from __future__ import annotations

import re

from torchdrop.data.examples import Examples

# Frequent in English, and no frequent word of another language that is written in Latin letters.
_ENGLISH = frozenset(
    """the and to of you that it for with this what how my your are have has not from can be at
    why where when who which would does did about there they she his but or please""".split()  # noqa: SIM905
)
_ENGLISH_SHARE, _ROWS = 0.08, 2000


def is_english(examples: Examples) -> bool:
    """Whether a sample of the texts has as many common English words as English text would."""
    rows = examples.inputs[:: max(1, len(examples) // _ROWS)]
    text = " ".join(cell if isinstance(cell, str) else " ".join(cell) for r in rows for cell in r)
    words = re.findall(r"[^\W\d_]+", text.lower())
    return sum(word in _ENGLISH for word in words) >= _ENGLISH_SHARE * len(words)
