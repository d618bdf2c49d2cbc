"""Tells whether a file gives several labels to a row, where no flag says so."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import pairwise
from typing import Any

from torchdrop.data.examples import Examples
from torchdrop.data.formats.fasttext import label_names
from torchdrop.data.numbers import is_number
from torchdrop.data.table import Column, Table, some_rows
from torchdrop.data.tags import OTHER_SEPARATORS, SEPARATORS, joins_labels
from torchdrop.errors import TorchdropError

_IDS = re.compile(r"(0|[1-9]\d*)(, ?(0|[1-9]\d*))*")
_THOUSANDS = re.compile(r"\d{1,3}(,\d{3})+")
_LIST = re.compile(
    r"""\[\s*(['"].*['"]|[\d\s,]*)\s*\]|\{\s*"choices".*\}|[({]'[^:]*',?[)}]""", re.DOTALL
)
_FEWEST_TO_TELL = 10


def without_fasttext_prefix(table: Table, position: int) -> Table:
    """Put names in place of ``__label__`` words, as lists if any row has several."""
    column = table.columns[position]
    if not all(map(label_names, column.filled())):
        return table
    lists = list(map(label_names, column.cells))
    are_single = all(len(names) == 1 for names in lists if names)
    cells = [names and names[0] for names in lists] if are_single else lists
    columns = list(table.columns)
    columns[position] = replace(column, cells=cells)
    return replace(table, columns=columns)


def has_lists_of_one(table: Table, column: Column, task: str | None) -> bool:
    """Return whether a column's lists hold one class at most, as doccano exports single labels.

    Raises:
        TorchdropError: If an empty list could be a row without a class, or one without a label.
    """
    lists = [cell for cell in column.cells if isinstance(cell, list | dict)]
    if not lists or any(isinstance(cell, dict) or len(cell) > 1 for cell in lists):
        return False
    if task is None and not all(lists):
        raise TorchdropError(
            f"{table.where(list(column.cells).index([]))}: no row has several labels, and this one "
            "has none. Pass --task classification if such rows have not been labelled, or --task "
            "multilabel if no class fits them."
        )
    return True


def without_lists_of_one(table: Table, position: int) -> Table:
    """Put each list's only class in place of the list."""
    column, columns = table.columns[position], list(table.columns)
    cells = [next(iter(c), None) if isinstance(c, list) and len(c) < 2 else c for c in column.cells]
    columns[position] = replace(column, cells=cells)
    return replace(table, columns=columns)


def has_several_in_a_cell(table: Table, column: Column, are_numbers: bool) -> bool:
    """Return whether a column's cells join several labels.

    Args:
        are_numbers: Whether the user has said that a comma may be a decimal mark.

    Raises:
        TorchdropError: If a cell could be one label or several.
    """
    texts = Counter(cell for cell in column.cells if isinstance(cell, str))
    if not texts or column.class_names or table.path.is_dir() or are_numbers:
        return False
    if any(_LIST.fullmatch(text) and re.search(r"[,\s]", text) for text in texts):
        return True
    if all(map(_IDS.fullmatch, texts)):
        return _are_joined_ids(table, column, texts)
    if sum(map(is_number, texts)) > len(texts) / 2 and not any(
        m in t for t in texts for m in "|; "
    ):
        return False
    for mark in (*SEPARATORS, *OTHER_SEPARATORS):
        joined = joins_labels(texts, mark)
        # Among many names, one such as "table tennis" is made of two others by chance.
        if joined and (mark != " " or 10 * len(joined) >= len(texts)):
            if mark in SEPARATORS and len(joined) > 1:
                return True
            flag = "--task multilabel" if mark in SEPARATORS else f"--label-separator {mark!r}"
            raise TorchdropError(
                f"{_where(table, column, joined[0])} could be one class or several. Pass {flag} "
                "if it is several, or --task classification if it is one."
            )
    return False


def _where(table: Table, column: Column, text: str) -> str:
    row = next(row for row, cell in enumerate(column.cells) if cell == text)
    return f"{table.where(row)}: {text[:60]!r}"


def _are_joined_ids(table: Table, column: Column, texts: Counter[str]) -> bool:
    """Tell class ids such as 3,14 from numbers with a decimal comma."""
    joined = {text: [part.strip() for part in text.split(",")] for text in texts if "," in text}
    if all(map(_THOUSANDS.fullmatch, joined)):
        return False
    if any(len(parts) > 2 or " " in text for text, parts in joined.items()):
        return True
    seconds = {second for _, second in joined.values()}
    # A class does not occur twice in a row, and halves and quarters are fractions.
    if any(a == b for a, b in joined.values()) or seconds <= {"0", "5", "25", "50", "75"}:
        return False
    known = texts.keys() | {first for first, _ in joined.values()}
    are_known = len(seconds & known) >= 0.8 * len(seconds)
    rise = all(int(a) < int(b) for parts in joined.values() for a, b in pairwise(parts))
    are_rising = rise and len(joined) >= _FEWEST_TO_TELL
    if are_known and are_rising:
        return True
    if are_known or are_rising or 2 * sum(texts[text] for text in joined) <= texts.total():
        raise TorchdropError(
            f"{_where(table, column, next(iter(joined)))} could be two classes, or a number with "
            "a decimal comma. Pass --task multilabel or --task regression."
        )
    return False


def _rows_by_input(split: Examples) -> list[list[int]]:
    rows: dict[Any, list[int]] = defaultdict(list)
    for row, content in enumerate(split.contents()):
        rows[content].append(row)
    return list(rows.values())


def has_a_row_for_each_label(train: Examples) -> bool:
    """Return whether an input's labels are spread over several rows.

    Raises:
        TorchdropError: If those rows could also be labels that disagree.
    """
    groups = _rows_by_input(train)
    spread = [rows for rows in groups if len({train.targets[row] for row in rows}) > 1]
    agreeing = sum(len({train.targets[row] for row in rows}) < len(rows) for rows in groups)
    if len(spread) < max(3, len(groups) / 20) or agreeing >= len(spread):
        return False
    if not agreeing and len(set(train.targets)) > 2 and len(spread) >= max(5, len(groups) / 5):
        return True
    raise TorchdropError(
        f"{train.path}: {len(spread):,} of its {len(groups):,} inputs have several rows with "
        f"different labels, such as {some_rows([train.numbers[row] for row in spread[0]])}. Pass "
        "--task multilabel if all of an input's labels hold, or --task classification if they "
        "are different opinions."
    )


def join_rows(splits: dict[str, Examples], notes: list[str]) -> dict[str, Examples]:
    """Give each input one row with all its labels, in splits that have one label a row."""
    joined = {}
    for name, split in splits.items():
        lists = [(one,) if isinstance(one, str) else one for one in split.targets]
        groups = _rows_by_input(split)
        targets = [tuple(sorted({n for row in rows for n in lists[row]})) for rows in groups]
        if all(len(names) <= 1 for names in lists) and any(len(names) > 1 for names in targets):
            notes.append(
                f"{split.path}: joined its rows into one for each of {len(groups):,} inputs."
            )
            joined[name] = replace(split.select([rows[0] for rows in groups]), targets=targets)
        else:
            joined[name] = replace(split, targets=lists)
    return joined
