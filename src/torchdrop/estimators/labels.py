"""Converts between an estimator's labels, of any type, and the class names that a model has."""

from __future__ import annotations

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, Literal

import numpy as np

from torchdrop.data.memory import is_missing
from torchdrop.data.spellings import match_names
from torchdrop.data.table import Column, clean
from torchdrop.errors import InputError

_PLAIN = (str, bool, int, float)
_SEVERAL = (list, tuple, set, frozenset, np.ndarray)


@dataclass(frozen=True)
class Labels:
    """A classifier's labels.

    Attributes:
        values: As the user gave them, in the order of the model's classes.
        form: Whether a row has ``one``, several (``lists``), or a 0 or 1 for each (``flags``).
    """

    values: Any
    form: Literal["one", "lists", "flags"]

    @classmethod
    def of(cls, y: Any) -> Labels:
        """Find the labels in ``y``.

        Raises:
            InputError: If they are not classes.
        """
        rows = as_rows(y)
        if not any(isinstance(row, _SEVERAL) for row in rows):
            return cls(_distinct(rows, np.asarray(y).dtype if hasattr(y, "dtype") else None), "one")
        if not all(isinstance(row, _SEVERAL) for row in rows):
            raise InputError(
                "Some rows of y are lists of labels, and some are not. Give a list for each."
            )
        if _are_flags(rows):
            return cls(np.array(getattr(y, "columns", range(len(rows[0])))), "flags")
        if len(getattr(y, "shape", ())) > 1:
            raise InputError(
                "y has several columns, and they do not hold only 0 and 1. Fit one model for each "
                "column, or give a list of labels for each row."
            )
        return cls(_distinct([label for row in rows for label in row], None), "lists")

    def to_json(self) -> dict[str, Any]:
        values = self.values.tolist()
        if not all(type(value) in _PLAIN for value in values):
            return {"form": self.form}
        return {"form": self.form, "labels": values, "dtype": self.values.dtype.str}

    @property
    def names(self) -> list[str]:
        return list(map(self._name, self.values))

    def _name(self, value: Any) -> str:
        """Several labels a row are read as a file's are, which tidies their spelling."""
        return (
            str(value)
            if self.form == "one"
            else clean(unicodedata.normalize("NFC", str(value))) or ""
        )

    def column(self, name: str, y: Any) -> Column:
        """Return ``y`` as a table's column of class names."""
        names, rows = self.names, as_rows(y)
        if len(set(names)) < len(names) or (self.form != "one" and "" in names):
            raise InputError("Some labels in y are empty, or differ only in spacing. Rename them.")
        if self.form == "flags":
            return Column(name, [list(compress(names, row)) for row in rows], names)
        by_value = dict(zip(self.values, names, strict=True))
        if self.form == "lists":
            return Column(name, [[by_value[label] for label in row] for row in rows], names)
        return Column(name, [by_value[row] for row in rows], names)

    def decode(self, predictions: Sequence[Any], names: Sequence[str]) -> Any:
        """Return a model's answers, which use its classes' ``names``, in the user's form."""
        places = {name: place for place, name in enumerate(names)}
        if self.form == "one":
            return self.values[[places[name] for name in predictions]]
        if self.form == "lists":
            return [self.values[[places[name] for name in row]].tolist() for row in predictions]
        flags = [[name in row for name in names] for row in predictions]
        return np.array(flags, int).reshape(-1, len(names))

    def encode(self, y: Any, names: Sequence[str]) -> list[set[str | None]]:
        """Return the class names of each row, with None for a label that is no class."""
        if self.form == "flags" and set(getattr(y, "columns", ())) == set(self.values):
            y = y[list(self.values)]
        rows = as_rows(y)
        if self.form != "one" and _are_flags(rows) and len(rows[0]) == len(names):
            return [set(compress(names, row)) for row in rows]
        own = dict(zip(self.values, names, strict=True))
        lists = (row if isinstance(row, _SEVERAL) else [row] for row in rows)
        texts = [[own.get(label, str(label)) for label in row] for row in lists]
        known = match_names(texts, names)
        return [{known[text] for text in row} for row in texts]


def as_rows(y: Any) -> list[Any]:
    """Return each row's label, or its labels.

    Raises:
        InputError: If ``y`` is no list of them, or a row has none.
    """
    y = y.toarray() if hasattr(y, "toarray") else y
    if y is None or isinstance(y, Mapping | set) or not hasattr(y, "__len__"):
        raise InputError(f"y should hold a label for each row, and is {type(y).__name__}.")
    if len(getattr(y, "shape", ())) > 1 or hasattr(y, "numpy"):
        y = np.asarray(y)
        y = y[:, 0] if y.shape[1:] == (1,) else y
    rows = list(y)
    single = ((i, row) for i, row in enumerate(rows) if not isinstance(row, _SEVERAL))
    if missing := [i for i, row in single if is_missing(row) or not str(row).strip()]:
        raise InputError(
            f"y has no label in {len(missing):,} row(s), such as row {missing[0]}. Leave those "
            "out, or pass their inputs as unlabelled=."
        )
    return rows


def _are_flags(rows: list[Any]) -> bool:
    if not all(isinstance(row, list | tuple | np.ndarray) for row in rows):
        return False
    is_binary = all(value in (0, 1) for row in rows for value in row)
    return is_binary and len(set(map(len, rows))) == 1 and len(rows[0]) > 1


def _distinct(labels: list[Any], dtype: Any) -> Any:
    """Return the labels once each, sorted if they can be."""
    found = [x.item() if isinstance(x, np.generic) else x for x in dict.fromkeys(labels)]
    if any(isinstance(label, float) and not label.is_integer() for label in found):
        raise InputError("y holds fractions, which are amounts and not classes. Use td.Regressor.")
    if len({isinstance(label, str) for label in found}) > 1:
        raise InputError("y mixes texts with labels of other types. Give them all one type.")
    try:
        found.sort()
    except TypeError:
        found.sort(key=str)
    return np.array(found, dtype if dtype or all(type(x) in _PLAIN for x in found) else object)
