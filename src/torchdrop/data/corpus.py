"""From the user's paths to the splits of a run."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torchdrop.data import sampling, tags, targets
from torchdrop.data.columns import Roles, choose_roles, match_roles, with_image_files
from torchdrop.data.examples import Examples, take_examples
from torchdrop.data.readers import read_pairs, read_table
from torchdrop.data.table import holds_images, some_rows
from torchdrop.errors import TorchdropError


@dataclass(frozen=True)
class Corpus:
    splits: dict[str, Examples]
    """``train``, and where there are any ``eval``, ``eval2`` and so on, and ``test``."""
    task: str
    modality: str
    input_columns: list[str]
    label_column: str
    classes: list[str] | None
    notes: list[str]

    def divide(self, limit: int | None, seed: int, fold: tuple[int, int] | None = None) -> Corpus:
        """Hold out a fifth unless there is an eval split, then cut the rest down to ``limit``.

        A ``fold`` of (2, 5) holds out the second of five parts instead.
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
        return replace(self, splits=splits, notes=[*self.notes, *_leaks(splits)])

    def digest(self) -> str:
        """Changes when any example does."""
        digest = hashlib.sha256(repr(self.classes).encode())
        for name, split in sorted(self.splits.items()):
            for example in zip(split.contents(), split.targets, strict=True):
                digest.update(repr((name, example)).encode())
        return digest.hexdigest()

    def _strata(self, split: Examples) -> Sequence[Any]:
        if self.task == "translation":
            return [None] * len(split)
        if self.task == "multilabel":  # by each row's rarest class, the one most easily lost
            counts = Counter(name for names in split.targets for name in names)
            return [min(names, key=counts.__getitem__, default="") for names in split.targets]
        return split.targets


def _leaks(splits: dict[str, Examples]) -> list[str]:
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
        watched, test = set(splits["eval"].contents()), splits["test"]
        if shared := sum(row in watched for row in test.contents()):
            notes.append(
                f"{shared:,} of the {len(test):,} test rows are eval rows too, so whatever is "
                "chosen on eval has an optimistic test score."
            )
    return notes


def load_corpus(
    train: Path,
    eval: Path | Sequence[Path] | None = None,
    test: Path | None = None,
    *,
    text: Sequence[str] = (),
    label: str | Sequence[str] | None = None,
    task: str | None = None,
    languages: tuple[str, str] | None = None,
) -> Corpus:
    """Read the splits. Columns and task are inferred from the training file unless given."""
    paths = {"train": train}
    for i, path in enumerate([eval] if isinstance(eval, Path) else eval or ()):
        paths[f"eval{i + 1}" if i else "eval"] = path
    paths |= {"test": test} if test else {}
    if languages:
        return _load_translation(paths, languages)
    return _load_labelled(paths, text, [label] if isinstance(label, str) else label or (), task)


def _load_translation(paths: dict[str, Path], languages: tuple[str, str]) -> Corpus:
    notes: list[str] = []
    splits = {}
    for name, path in paths.items():
        table = read_pairs(path, languages)
        source, target = map(table.find, languages)
        if source == target:
            raise TorchdropError("--source and --target must each name a different column.")
        notes += table.notes
        splits[name] = take_examples(table, Roles((source,), target), False, notes)
    return Corpus(splits, "translation", "text", [languages[0]], languages[1], None, notes)


def _load_labelled(
    paths: dict[str, Path], text: Sequence[str], labels: Sequence[str], task: str | None
) -> Corpus:
    first = read_table(paths["train"], [*text, *labels])
    header = [column.name for column in first.columns]
    flags = labels if len(labels) > 1 else ()
    if flags:
        first, labels = tags.join_flags(first, flags), [str(len(header))]
    roles = choose_roles(first, text, labels[0] if labels else None)
    first = with_image_files(first, roles.inputs)
    inputs, target = [first.columns[i] for i in roles.inputs], first.columns[roles.label]
    images = holds_images(inputs[0])
    if images and len(inputs) > 1:
        raise TorchdropError("Images cannot be paired with a second column: pass --text once.")
    if tags.holds_lists(target):
        if task not in (None, "multilabel"):
            raise TorchdropError(f"{first.path} has several labels a row: leave out --task {task}.")
        task = "multilabel"
    tables, places = [first], [roles]
    for path in list(paths.values())[1:]:
        table = read_table(path, header)
        table = tags.join_flags(table, flags, target.class_names or ()) if flags else table
        places.append(match_roles(table, first, roles))
        tables.append(with_image_files(table, places[-1].inputs) if images else table)
    if task == "multilabel":
        tables = tags.split_tags([(t, p.label) for t, p in zip(tables, places, strict=True)])

    notes: list[str] = []
    splits = {}
    for name, table, place in zip(paths, tables, places, strict=True):
        notes += table.notes
        if name == "train" and not table.has_header:
            notes.append(f"{table.path} has no header: its first row is data.")
        splits[name] = take_examples(table, place, images, notes)

    task = task or targets.infer_task(splits["train"], target)
    splits, classes = targets.settle(splits, task, target.class_names, notes)
    modality = "image" if images else "text"
    return Corpus(splits, task, modality, [c.name for c in inputs], target.name, classes, notes)
