"""Reads labels as classes or as numbers. All splits share one list of classes."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from torchdrop.data import names
from torchdrop.data.examples import Examples
from torchdrop.data.numbers import Written, is_number, parse_numbers
from torchdrop.data.readers import is_delimited
from torchdrop.data.spellings import known_spellings, usual_spellings
from torchdrop.data.table import Column, name_key
from torchdrop.errors import TorchdropError

MAX_CLASSES = 100_000
_WHOLE = re.compile(r"([+-]?\d+)(?:[.,]0{1,2})?")


def are_amounts(train: Examples, label: Column) -> bool:
    """Return whether the training labels are amounts, and not the names of classes.

    Raises:
        TorchdropError: If they are many whole numbers, which could be either.
    """
    values = set(train.targets)
    if label.class_names or train.path.is_dir():
        return False
    numeric = {value for value in values if is_number(value)}
    # A few words among many numbers are mistakes, which reading the numbers then points to.
    if len(numeric) <= len(values) / 2:
        return False
    if not all(re.fullmatch(r"[+-]?\d+([.,]0*)?\s?%?", value) for value in numeric):
        return True
    if len(values) <= 20 or name_key(label.name) in names.LABELS + names.CLASSES:
        return False
    raise TorchdropError(
        f"Column {label.name!r} of {train.path} holds {len(values):,} different whole numbers, "
        "which could be classes or amounts. Pass --task classification or --task regression."
    )


def merge_spellings(splits: dict[str, Examples], notes: list[str]) -> dict[str, Examples]:
    """Return the splits with one spelling for labels that differ only in case or spacing."""
    each = [(t,) if isinstance(t, str) else t for split in splits.values() for t in split.targets]
    counts = Counter(name for names in each for name in names)
    if {name.lower() for name in counts} <= {"true", "false"}:
        return splits
    usual = usual_spellings(Counter({n: c for n, c in counts.items() if not is_number(n)}), notes)
    return {name: _respelt(split, usual) for name, split in splits.items()}


def match_classes(
    split: Examples, classes: Sequence[str], declared: Sequence[str] | None
) -> Examples:
    """Spell each label as a saved model does, or refuse one that it does not know."""
    if declared and all(map(str.isdecimal, classes)) and not set(declared) & set(classes):
        split = _respelt(split, {name: str(i) for i, name in enumerate(declared)})
    each = [(target,) if isinstance(target, str) else target for target in split.targets]
    return _respelt(split, known_spellings(each, classes, split.where))


def _respelt(split: Examples, usual: dict[str, str]) -> Examples:
    def respelt(target: str | tuple[str, ...]) -> str | tuple[str, ...]:
        if isinstance(target, str):
            return usual.get(target, target)
        return tuple(sorted({usual.get(name, name) for name in target}))

    return replace(split, targets=list(map(respelt, split.targets)))


def read_numbers(splits: dict[str, Examples], decimal_mark: str | None) -> dict[str, Examples]:
    """Return the splits with their labels as floats.

    Raises:
        TorchdropError: If a label is not a number, or could be two different numbers.
    """
    written = [
        Written(s.targets, s.where, not is_delimited(s.path), s.separator) for s in splits.values()
    ]
    mark = {"point": ".", "comma": ","}.get(decimal_mark or "")
    parsed = parse_numbers(written, mark, "--decimal-mark point or --decimal-mark comma")
    read = zip(splits.items(), parsed, strict=True)
    return {name: replace(split, targets=numbers) for (name, split), numbers in read}


def list_tags(
    splits: dict[str, Examples], declared: Sequence[str] | None, notes: list[str]
) -> list[str]:
    """Return the classes of splits with a tuple of classes a row. Raises as `read_classes` does."""
    each = [replace(s, targets=[n for ns in s.targets for n in ns]) for s in splits.values()]
    return _list_classes(each, declared, notes)


def read_classes(
    splits: dict[str, Examples], declared: Sequence[str] | None, notes: list[str]
) -> tuple[dict[str, Examples], list[str]]:
    """Return the splits with each class spelt one way, and the classes.

    ``declared`` holds the class names that the file itself lists, in their order.

    Raises:
        TorchdropError: If there are too few or too many classes, or a split shares none.
    """
    splits = {name: _unify_spelling(split, declared) for name, split in splits.items()}
    return splits, _list_classes(list(splits.values()), declared, notes)


def _unify_spelling(split: Examples, declared: Sequence[str] | None) -> Examples:
    """Spell each class one way, where files have ``1`` and ``1.0``, or ``True`` and ``TRUE``."""
    spelling = {value: unicodedata.normalize("NFC", value) for value in set(split.targets)}
    whole = {value: match[1] for value in spelling if (match := _WHOLE.fullmatch(value))}
    if declared and not spelling.keys() & set(declared):
        by_index = {str(i): name for i, name in enumerate(declared)}
        spelling = {value: by_index.get(whole.get(value, value), value) for value in spelling}
    elif declared:
        return split
    elif len(whole) == len(spelling):
        spelling = whole
    elif {value.lower() for value in spelling} <= {"true", "false"}:
        spelling = {value: value.lower() for value in spelling}
    return replace(split, targets=[spelling[value] for value in split.targets])


def _list_classes(
    splits: Sequence[Examples], declared: Sequence[str] | None, notes: list[str]
) -> list[str]:
    """Return every split's classes in one order. The first split is the training set."""
    train, *others = splits
    counts = Counter(train.targets)
    if not counts:
        raise TorchdropError(f"No row of {train.path} has a label.")
    if (most := max(len(counts), len(declared or ()))) > MAX_CLASSES:
        raise TorchdropError(
            f"{train.path} has {most:,} different labels, and the limit is {MAX_CLASSES:,} "
            "classes. Pass another --label, or --task regression."
        )
    if len(counts) == 1:
        raise TorchdropError(
            f"Every row of {train.path} has the label {train.targets[0]!r}. "
            "At least two classes are needed."
        )
    if len(counts) == len(train) and not train.path.is_dir() and len(train) > 100:
        raise TorchdropError(
            f"No two rows of {train.path} have the same label, so these are not classes. "
            "Pass another --label, --task regression or --task multilabel."
        )
    found = set(counts)
    for split in others:
        unseen = sorted(set(split.targets) - counts.keys())
        if unseen and len(unseen) == len(set(split.targets)):
            raise TorchdropError(
                f"{split.path} shares no label with {train.path}: it has {unseen[:3]}, "
                f"and the training file has {sorted(counts)[:3]}."
            )
        if unseen:
            rows = sum(name not in counts for name in split.targets)
            notes.append(
                f"{split.path} has {len(unseen):,} label(s), in {rows:,} row(s), that the training "
                f"data lacks, such as {unseen[0]!r}. The model cannot learn them."
            )
        found.update(unseen)
    rest = sorted(found - set(declared or ()))
    if all(re.fullmatch(r"-?\d{1,18}", name) for name in rest):
        rest.sort(key=int)
    return list(dict.fromkeys([*(declared or ()), *rest]))
