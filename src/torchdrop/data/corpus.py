"""The splits of a run, and how rows are held out of them."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torchdrop.data import sampling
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

    def divide(
        self,
        limit: int | None,
        seed: int,
        fold: tuple[int, int] | None = None,
        holdout: float = 0.2,
    ) -> Corpus:
        """Hold out a share unless there is an eval split, then cut the rest down to ``limit``.

        A ``fold`` of (2, 5) holds out the second of five parts instead. Without one, a ``holdout``
        of 0 makes no eval split.

        Raises:
            TorchdropError: If there are too few rows to hold some out.
        """
        splits = dict(self.splits)
        if fold is not None:
            whole = splits["train"]
            if len(whole) < 2 * fold[1]:
                raise TorchdropError(
                    f"{whole.path} has {len(whole):,} rows, too few for {fold[1]:,} folds. "
                    "Use fewer folds, or add rows."
                )
            kept, held = sampling.fold(self.strata_of(whole), fold[0] - 1, fold[1], seed)
            splits.update(train=whole.select(kept), eval=whole.select(held))
        elif "eval" not in splits and holdout:
            whole = splits["train"]
            kept, held = sampling.hold_out(self.strata_of(whole), seed, holdout)
            if not held:
                cause = ": no label occurs twice" if self.classes else ""
                raise TorchdropError(
                    f"{whole.path} has too few rows to hold some out{cause}. "
                    "Add rows, or pass --eval or --holdout 0."
                )
            splits.update(train=whole.select(kept), eval=whole.select(held))
        if limit is not None:
            train = splits["train"]
            splits["train"] = train.select(sampling.subset(self.strata_of(train), limit, seed))
        divided = replace(self, splits=splits)
        notes = [*_overlap_notes(splits), *divided._unlabelled_notes(), *self._rare_class_notes()]
        return replace(divided, notes=[*self.notes, *notes])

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


def _overlap_notes(splits: dict[str, Examples]) -> list[str]:
    trained, notes = set(splits["train"].contents()), []
    for name, split in splits.items():
        rows = zip(split.numbers, split.contents(), strict=True)
        if name != "train" and (both := [number for number, row in rows if row in trained]):
            notes.append(
                f"{len(both):,} of the {len(split):,} {name.rstrip('0123456789')} rows have an "
                f"input that is in the training set too, which flatters the score ({split.path}, "
                f"{some_rows(both)})."
            )
    if "test" in splits and "eval" in splits:
        in_eval, test = set(splits["eval"].contents()), splits["test"]
        if shared := sum(row in in_eval for row in test.contents()):
            notes.append(
                f"{shared:,} of the {len(test):,} test rows are eval rows too, so whatever is "
                "chosen on eval has an optimistic test score."
            )
    return notes
