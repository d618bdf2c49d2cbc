"""Reads the lists that JSON, pandas and NumPy write into the cells of a table."""

from __future__ import annotations

import ast
import json
import re
import warnings
from typing import Any

_STRING = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
# NumPy puts no comma between the items, which Python would join into one text.
_WITHOUT_COMMA = re.compile(rf"({_STRING}|[\w.]++|[\]}}])(\s++(?=['\"\w\[{{-]))?")
_WRAPPER = re.compile(rf"({_STRING})|\b(?:array|list|np\.\w+)(?=\()|,\s*dtype=[\w<'\"]+")


def as_list(cell: Any) -> list[Any] | None:
    """Return the list that a cell holds or spells, or None if it is no list."""
    if not isinstance(cell, str):
        return cell if isinstance(cell, list) else None
    text = cell.strip()
    if text[:1] + text[-1:] != "[]":
        return None
    try:
        try:
            return json.loads(text, strict=False)
        except ValueError:
            text = _WRAPPER.sub(lambda found: found[1] or "", text)
            text = _WITHOUT_COMMA.sub(lambda found: found[1] + ("," if found[2] else ""), text)
            with warnings.catch_warnings(action="ignore"):  # of an unknown escape, such as \d
                value = ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None
    return value if isinstance(value, list) else None
