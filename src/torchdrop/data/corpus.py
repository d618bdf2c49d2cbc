"""From the user's paths to the splits of a run."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from torchdrop.data import sampling, targets
from torchdrop.data.columns import choose_roles, holds_images, match_roles
from torchdrop.data.examples import Examples, take_examples
from torchdrop.data.readers import read_table
from torchdrop.errors import TorchdropError


@dataclass(frozen=True)
class Corpus:
    splits: dict[str, Examples]
    """``train``, and ``eval`` and ``test`` where there are any."""
    task: str
    modality: str
    input_columns: list[str]
    label_column: str
    classes: list[str] | None
    notes: list[str]

    def divide(self, limit: int | None, seed: int) -> Corpus:
        """Hold out a fifth unless there is an eval split, then cut the rest down to ``limit``."""
        splits = dict(self.splits)
        if "eval" not in splits:
            whole = splits["train"]
            kept, held = sampling.hold_out(whole.targets, seed)
            if not held:
                raise TorchdropError(
                    f"{whole.path} has too few rows to hold some out: no label occurs twice. "
                    "Add rows, or pass --eval."
                )
            splits.update(train=whole.select(kept), eval=whole.select(held))
        if limit is not None:
            train = splits["train"]
            splits["train"] = train.select(sampling.subset(train.targets, limit, seed))
        return replace(self, splits=splits)

    def digest(self) -> str:
        """Changes when any example does. An image file counts by its size and time."""
        digest = hashlib.sha256(repr(self.classes).encode())
        for name, split in sorted(self.splits.items()):
            for inputs, target in zip(split.inputs, split.targets, strict=True):
                for cell in (name, target, *inputs):
                    if isinstance(cell, Path):
                        cell = (cell.name, cell.stat().st_size, cell.stat().st_mtime_ns)
                    digest.update(cell if isinstance(cell, bytes) else repr(cell).encode())
        return digest.hexdigest()


def load_corpus(
    train: Path,
    eval: Path | None = None,
    test: Path | None = None,
    *,
    text: Sequence[str] = (),
    label: str | None = None,
    task: str | None = None,
) -> Corpus:
    """Read the splits. Columns and task are inferred from the training file unless given."""
    first = read_table(train, [*text, *([label] if label else [])])
    roles = choose_roles(first, text, label)
    inputs, target = [first.columns[i] for i in roles.inputs], first.columns[roles.label]
    images = holds_images(inputs[0])
    if images and len(inputs) > 1:
        raise TorchdropError("Images cannot be paired with a second column: pass --text once.")
    notes = list(first.notes)
    if not first.has_header:
        notes.append(f"{train} has no header: its first row is data.")
    splits = {"train": take_examples(first, roles, images, notes)}
    for name, path in (("eval", eval), ("test", test)):
        if path is not None:
            table = read_table(path, [column.name for column in first.columns])
            notes += table.notes
            splits[name] = take_examples(table, match_roles(table, first, roles), images, notes)

    task = task or targets.infer_task(splits["train"], target)
    if task == "regression":
        splits = {name: targets.as_numbers(split) for name, split in splits.items()}
        classes = None
    else:
        splits = {name: targets.as_classes(s, target.class_names) for name, s in splits.items()}
        classes = targets.list_classes(list(splits.values()), target.class_names, notes)
    modality = "image" if images else "text"
    return Corpus(splits, task, modality, [c.name for c in inputs], target.name, classes, notes)
