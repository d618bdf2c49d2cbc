"""Reads folders of images or of text files."""

from __future__ import annotations

import os
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from torchdrop.data.formats.text import read_text
from torchdrop.data.images import is_image_file
from torchdrop.data.table import Column, Table, clean
from torchdrop.errors import TorchdropError

_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "eval", "test", "testing"}
_CLUTTER = {"__MACOSX", "__pycache__", "@eaDir", "Thumbs.db", "desktop.ini"}
_UNLABELLED = "unsup"  # IMDb's


def read_class_folders(path: Path, expected: Collection[str]) -> Table:
    """Read a folder that has one folder of images or .txt files for each class.

    Raises:
        TorchdropError: If the folder holds splits such as train and test, or no such files.
    """
    entries = [entry for entry in sorted(path.iterdir()) if not _is_hidden(entry.name)]
    folders = [entry for entry in entries if entry.is_dir()]
    splits = [folder for folder in folders if folder.name.lower() in _SPLITS]
    training = [folder for folder in splits if folder.name.lower().startswith("train")]
    # Among other names, `train` alone is a class, as in CIFAR-100.
    has_train_and_more = 0 < len(training) < len(splits) and len(splits) > len(folders) / 4
    if splits and (splits == folders or has_train_and_more):
        raise TorchdropError(
            f"{path} holds splits, not classes. "
            f"Give one of them, such as {(training or splits)[0]}."
        )
    notes = []
    if path / _UNLABELLED in folders:
        folders.remove(path / _UNLABELLED)
        notes.append(f"{path}: skipped the folder {_UNLABELLED!r}, whose files have no label.")
    files, labels = [], []
    for folder in folders:
        found = list(_files_under(folder))
        files += found
        # macOS spells accents in file names another way than Linux does.
        labels += [unicodedata.normalize("NFC", folder.name).strip()] * len(found)
    is_text = sum(map(_is_text_file, files)) > sum(map(is_image_file, files))
    wanted = list(map(_is_text_file if is_text else is_image_file, files))
    if not any(wanted):
        raise TorchdropError(
            f"{path} has no images or .txt files in class folders. Give a file, or a folder laid "
            f"out as {path / 'cat' / '1.jpg'}, {path / 'dog' / '2.jpg'}."
        )
    others = [entry for entry in entries if not entry.is_dir()]
    others += [file for file, keep in zip(files, wanted, strict=True) if not keep]
    if others:
        notes.append(
            f"{path}: skipped {len(others):,} file(s) that are not "
            f"{'texts' if is_text else 'images'} in a class folder, "
            f"such as {others[0].relative_to(path)}."
        )
    kept: list[Any] = [file for file, keep in zip(files, wanted, strict=True) if keep]
    labels = [label for label, keep in zip(labels, wanted, strict=True) if keep]
    inputs = Column("text", _read_texts(kept, notes)) if is_text else Column("image", kept)
    return Table(path, [inputs, Column("label", labels)], range(1, len(kept) + 1), notes=notes)


def read_images(path: Path, expected: Collection[str]) -> Table:
    """Read one image, or all the images under a folder, without labels."""
    files = list(filter(is_image_file, _files_under(path))) if path.is_dir() else [path]
    if not files:
        raise TorchdropError(f"The model reads images, and {path} holds none.")
    return Table(path, [Column("image", files)], range(1, len(files) + 1))


def read_text_files(path: Path, expected: Collection[str]) -> Table:
    """Read each .txt file under a folder as one text, without labels."""
    notes: list[str] = []
    if not (files := list(filter(_is_text_file, _files_under(path)))):
        raise TorchdropError(f"The model reads text, and {path} holds no .txt files.")
    columns = [Column("file", list(map(str, files))), Column("text", _read_texts(files, notes))]
    return Table(path, columns, range(1, len(files) + 1), notes=notes)


def _files_under(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield every file that is not hidden, sorted by path. Links are followed, except in loops."""
    if (real := folder.resolve()) in above:
        return
    with os.scandir(folder) as found:
        entries = sorted((e.name, e.is_dir()) for e in found if not _is_hidden(e.name))
    for name, is_folder in entries:
        yield from _files_under(folder / name, above | {real}) if is_folder else [folder / name]


def _is_text_file(file: Path) -> bool:
    return file.suffix.lower() == ".txt"


def _read_texts(files: Sequence[Path], notes: list[str]) -> list[str | None]:
    guesses: list[str] = []
    texts = [clean(read_text(file, guesses)) for file in files]
    if guesses:
        notes.append(f"{len(guesses):,} text file(s) had their encoding guessed. {guesses[0]}")
    return texts


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _CLUTTER
