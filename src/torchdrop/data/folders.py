"""Images in one folder per class."""

from __future__ import annotations

import unicodedata
from collections.abc import Collection
from pathlib import Path

from torchdrop.data.table import Column, Table
from torchdrop.errors import TorchdropError

_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".avif", ".tif", ".tiff"}
_SUFFIXES |= {".ppm", ".pgm"}
_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "eval", "test", "testing"}
_CLUTTER = {"__MACOSX", "__pycache__", "@eaDir", "Thumbs.db", "desktop.ini"}


def read_folders(path: Path, expected: Collection[str]) -> Table:
    entries = [entry for entry in sorted(path.iterdir()) if not _is_hidden(entry.name)]
    folders = [entry for entry in entries if entry.is_dir()]
    if folders and {folder.name.lower() for folder in folders} <= _SPLITS:
        raise TorchdropError(
            f"{path} holds splits, not classes. Give one of them, such as {folders[0]}."
        )
    images, labels = [], []
    others = [entry for entry in entries if not entry.is_dir()]
    for folder in folders:
        for file in sorted(folder.rglob("*")):
            if file.is_dir() or any(map(_is_hidden, file.relative_to(folder).parts)):
                continue
            if file.suffix.lower() in _SUFFIXES:
                images.append(file)
                # macOS spells accents in file names another way than Linux does.
                labels.append(unicodedata.normalize("NFC", folder.name).strip())
            else:
                others.append(file)
    if not images:
        raise TorchdropError(
            f"{path} has no images in class folders. Give a file, or a folder laid out as "
            f"{path / 'cat' / '1.jpg'}, {path / 'dog' / '2.jpg'}."
        )
    notes = []
    if others:
        notes.append(
            f"{path}: skipped {len(others):,} file(s) that are not images in a class folder, "
            f"such as {others[0].relative_to(path)}."
        )
    columns = [Column("image", images), Column("label", labels)]
    return Table(path, columns, range(1, len(images) + 1), notes=notes)


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _CLUTTER
