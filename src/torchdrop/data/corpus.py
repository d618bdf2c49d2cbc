"""The splits of a run, and how rows are held out of them."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Any

from torchdrop.data import sampling
from torchdrop.data.copies import copy_groups
from torchdrop.data.examples import Examples
from torchdrop.data.table import some_rows
from torchdrop.errors import TorchdropError


@dataclass(frozen=True)
class Corpus:
    """The examples of a run, as a task has read them."""

    splits: dict[str, Examples]
    """``train``, and where there are any ``eval``, ``eval2`` and so on, and ``test``."""
    task: str
    modality: str
    """With ``task``, the key of the task in the registry."""
    input_columns: list[str]
    label_column: str
    classes: list[str] | None
    notes: list[str]
    strata: Callable[[Examples], Sequence[Any]] | None = field(default=None, compare=False)
    """Returns the value of each row that sampling is stratified by. None samples at random."""
    unlabelled: Examples | None = None
    """Rows to train on that have no label. Each of their targets is None."""
    groups_copies: bool = True
    """Whether a later split of the training rows must keep copies together."""

    def divide(
        self,
        limit: int | None,
        seed: int,
        fold: tuple[int, int] | None = None,
        holdout: float = 0.2,
        together: bool = True,
    ) -> Corpus:
        """Hold out a share unless there is an eval split, then cut the rest down to ``limit``.

        A ``fold`` of (2, 5) holds out the second of five parts instead. Without one, a ``holdout``
        of 0 makes no eval split. Copies and near copies stay on one side, unless not ``together``.

        Raises:
            TorchdropError: If there are too few rows to hold some out.
        """
        whole, splits, notes = self.splits["train"], dict(self.splits), []
        rows = {name: list(range(len(split))) for name, split in splits.items()}
        is_held_out = fold is not None or ("eval" not in splits and holdout > 0)
        if is_held_out:
            groups = self.train_groups if together else rows["train"]
            held = self._held_rows(groups, seed, fold, holdout)
            rows["eval"] = [row for row in rows["train"] if held[row]]
            rows["train"] = [row for row in rows["train"] if not held[row]]
            splits.update(train=whole.select(rows["train"]), eval=whole.select(rows["eval"]))
            notes += copy_notes(whole, groups)
        if limit is not None:
            sample = sampling.subset(self.strata_of(splits["train"]), limit, seed)
            rows["train"] = [rows["train"][i] for i in sample]
            splits["train"] = whole.select(rows["train"])
        if together:
            sources = {name: name for name in self.splits} | (
                {"eval": "train"} if is_held_out else {}
            )
            keys: dict[str, Sequence[Any]] = {
                name: [self._groups_across[source][row] for row in rows[name]]
                for name, source in sources.items()
                if len(self.splits) > 1
            }
        else:
            keys = {name: split.contents() for name, split in splits.items()}
        notes += _overlap_notes(splits, keys, skipped="eval" if is_held_out and together else None)
        divided = replace(self, splits=splits, groups_copies=together)
        notes += [*divided._unlabelled_notes(), *self._rare_class_notes()]
        return replace(divided, notes=[*self.notes, *notes])

    @cached_property
    def train_groups(self) -> list[int]:
        """The `copy_groups` of the training rows, or else a group for each row."""
        train = self.splits["train"]
        return copy_groups(train) if self.groups_copies else list(range(len(train)))

    @cached_property
    def _groups_across(self) -> dict[str, list[int]]:
        """Each split's groups of copies, numbered so that a group may lie in several splits."""
        groups = iter(copy_groups(Examples.joined(list(self.splits.values()))))
        return {name: list(islice(groups, len(split))) for name, split in self.splits.items()}

    def _held_rows(
        self, groups: list[int], seed: int, fold: tuple[int, int] | None, holdout: float
    ) -> list[bool]:
        """Return whether each training row is held out."""
        whole, distinct = self.splits["train"], len(set(groups))
        strata, has_copies = self.strata_of(whole), distinct < len(whole)
        without = f" ({distinct:,} without copies and near copies)" if has_copies else ""
        flattering = (
            " --copies anywhere parts copies, which flatters the score." if has_copies else ""
        )
        if fold is not None:
            if len(whole) < 2 * fold[1] or distinct < fold[1]:
                raise TorchdropError(
                    f"{whole.path} has {len(whole):,} rows{without}, too few for {fold[1]:,} "
                    f"folds. Use fewer folds, or add rows.{flattering}"
                )
            return [i + 1 == fold[0] for i in sampling.assign_folds(strata, groups, fold[1], seed)]
        held = sampling.hold_out(strata, groups, holdout, seed)
        if not any(held):
            cause = ": no label occurs twice" if self.classes else ""
            raise TorchdropError(
                f"{whole.path} has too few rows{without} to hold some out{cause}. "
                f"Add rows, or pass --eval or --holdout 0.{flattering}"
            )
        return held

    def strata_of(self, split: Examples) -> Sequence[Any]:
        """Return the value of each of a split's rows that sampling is stratified by."""
        return self.strata(split) if self.strata else [None] * len(split)

    def unlabelled_in(self, name: str) -> list[int]:
        """Return the numbers of the unlabelled rows whose input is also in the named split."""
        if self.unlabelled is None or name not in self.splits:
            return []
        scored = set(self.splits[name].contents())
        rows = zip(self.unlabelled.numbers, self.unlabelled.contents(), strict=True)
        return [number for number, row in rows if row in scored]

    def digest(self) -> str:
        """Return a hash of the classes and of every example."""
        digest = hashlib.sha256(repr(self.classes).encode())
        for name, split in sorted(self.splits.items()):
            for example in zip(split.contents(), split.targets, strict=True):
                digest.update(repr((name, example)).encode())
        for row in self.unlabelled.contents() if self.unlabelled else ():
            digest.update(repr(("unlabelled", row)).encode())
        return digest.hexdigest()

    def train_digest(self) -> str:
        """Return a hash of the training rows alone, which tells whether their file has changed."""
        train = {"train": self.splits["train"]}
        return replace(self, splits=train, classes=None, unlabelled=None).digest()

    def _unlabelled_notes(self) -> list[str]:
        if self.unlabelled is None:
            return []
        return [
            f"{len(both):,} of the {len(self.unlabelled):,} unlabelled rows are "
            f"{name.rstrip('0123456789')} rows too. Training sees their inputs, though not their "
            f"labels, which may flatter the score ({self.unlabelled.path}, {some_rows(both)})."
            for name in self.splits
            if name != "train" and (both := self.unlabelled_in(name))
        ]

    def _rare_class_notes(self) -> list[str]:
        train = self.splits["train"]
        if not self.classes or not isinstance(train.targets[0], str):
            return []
        counts = Counter(train.targets)
        alone = [row for row, name in enumerate(train.targets) if counts[name] == 1]
        if not alone:
            return []
        return [
            f"{train.path}: {len(alone):,} of the {len(counts):,} classes have only one row, such "
            f"as {train.targets[alone[0]]!r} ({some_rows([train.numbers[i] for i in alone])}). "
            "Such a class is hard to learn, and cannot be both trained on and held out. Add rows "
            "to it, or merge it with another."
        ]


def copy_notes(split: Examples, groups: list[int]) -> list[str]:
    copies = [row for row, first in enumerate(groups) if first != row]
    if not copies:
        return []
    copy, original = split.numbers[copies[0]], split.numbers[groups[copies[0]]]
    return [
        f"{split.path}: {len(copies):,} of the {len(split):,} rows are copies or near copies of "
        f"another, as row {copy} is of row {original}. Each is held out only with its original."
    ]


def _overlap_notes(
    splits: dict[str, Examples], keys: dict[str, Sequence[Any]], skipped: str | None
) -> list[str]:
    """Count the rows that two splits share, given a key for each row that is equal for copies."""
    trained, notes = set(keys.get("train", ())), []
    for name in (name for name in keys if name not in ("train", skipped)):
        split = splits[name]
        if both := [n for n, key in zip(split.numbers, keys[name], strict=True) if key in trained]:
            notes.append(
                f"{len(both):,} of the {len(split):,} {name.rstrip('0123456789')} rows have an "
                "input that is in the training set too, or nearly so, which flatters the score "
                f"({split.path}, {some_rows(both)})."
            )
    in_eval = set(keys.get("eval", ()))
    if shared := sum(key in in_eval for key in keys.get("test", ())):
        notes.append(
            f"{shared:,} of the {len(keys['test']):,} test rows are eval rows too, or nearly so. "
            "Whatever is chosen on eval then has an optimistic test score."
        )
    return notes
