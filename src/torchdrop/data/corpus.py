"""The splits of a run, and how rows are held out of them."""

from __future__ import annotations

import hashlib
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

    def divide(self, limit: int | None, seed: int, fold: tuple[int, int] | None = None) -> Corpus:
        """Hold out a fifth unless there is an eval split, then cut the rest down to ``limit``.

        A ``fold`` of (2, 5) holds out the second of five parts instead.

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
            kept, held = sampling.fold(self._strata(whole), fold[0] - 1, fold[1], seed)
            splits.update(train=whole.select(kept), eval=whole.select(held))
        elif "eval" not in splits:
            whole = splits["train"]
            kept, held = sampling.hold_out(self._strata(whole), seed)
            if not held:
                cause = ": no label occurs twice" if self.classes else ""
                raise TorchdropError(
                    f"{whole.path} has too few rows to hold some out{cause}. "
                    "Add rows, or pass --eval."
                )
            splits.update(train=whole.select(kept), eval=whole.select(held))
        if limit is not None:
            train = splits["train"]
            splits["train"] = train.select(sampling.subset(self._strata(train), limit, seed))
        return replace(self, splits=splits, notes=[*self.notes, *_overlap_notes(splits)])

    def digest(self) -> str:
        """Return a hash of the classes and of every example."""
        digest = hashlib.sha256(repr(self.classes).encode())
        for name, split in sorted(self.splits.items()):
            for example in zip(split.contents(), split.targets, strict=True):
                digest.update(repr((name, example)).encode())
        return digest.hexdigest()

    def _strata(self, split: Examples) -> Sequence[Any]:
        return self.strata(split) if self.strata else [None] * len(split)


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
    if "test" in splits:
        in_eval, test = set(splits["eval"].contents()), splits["test"]
        if shared := sum(row in in_eval for row in test.contents()):
            notes.append(
                f"{shared:,} of the {len(test):,} test rows are eval rows too, so whatever is "
                "chosen on eval has an optimistic test score."
            )
    return notes
