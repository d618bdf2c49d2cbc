"""Reads CIFAR-10 and CIFAR-100 in their authors' Python format, as torchvision downloads it."""

from __future__ import annotations

import pickle
from collections.abc import Collection
from pathlib import Path
from typing import Any

from torchdrop.data.images import Stored
from torchdrop.data.table import Column, Table
from torchdrop.errors import TorchdropError

_PPM_HEADER = b"P6 32 32 255\n"
_LABELS = {
    "labels": ("label", "label_names"),
    "fine_labels": ("label", "fine_label_names"),
    "coarse_labels": ("coarse", "coarse_label_names"),
}


class _ArraysOnly(pickle.Unpickler):
    """An unpickler that builds only NumPy arrays, so that a file cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] != "numpy" or name not in ("_reconstruct", "ndarray", "dtype"):
            raise pickle.UnpicklingError(f"it asks for {module}.{name}")
        return super().find_class("numpy._core.multiarray", name)


def is_cifar_split(path: Path) -> bool:
    """Return whether ``path`` is ``train`` or ``test`` in a CIFAR folder. It need not exist."""
    return bool(_files(path))


def _files(path: Path) -> list[Path]:
    """Return the file of class names and the split's batches, or nothing if it is not CIFAR."""
    folder = path.parent
    if path.is_dir() or path.name not in ("train", "test", "test_batch"):
        return []
    if (folder / "batches.meta").is_file():
        batches = "data_batch_?" if path.name == "train" else "test_batch"
        return [folder / "batches.meta", *sorted(folder.glob(batches))]
    return [folder / "meta", path] if (folder / "meta").is_file() else []


def read_cifar(path: Path, expected: Collection[str]) -> Table:
    """Read a split's images into memory, with their class names.

    Raises:
        TorchdropError: If a batch is damaged, or holds anything but arrays.
    """
    images: list[Stored] = []
    labels: dict[str, Column] = {}
    try:
        meta, *batches = map(_unpickle, _files(path))
        for batch in batches:
            planes = batch["data"].reshape(-1, 3, 32, 32)
            images += [Stored(_PPM_HEADER + image.transpose(1, 2, 0).tobytes()) for image in planes]
            for key in (key for key in _LABELS if key in batch):
                name, classes = _LABELS[key][0], meta[_LABELS[key][1]]
                earlier = labels[name].cells if name in labels else []
                labels[name] = Column(name, [*earlier, *(classes[i] for i in batch[key])], classes)
    except (pickle.PickleError, EOFError, LookupError, ValueError, TypeError) as error:
        raise TorchdropError(
            f"{path} is not a readable CIFAR split ({error}). Unpack the archive again."
        ) from None
    return Table(path, [Column("image", images), *labels.values()], range(1, len(images) + 1))


def _unpickle(file: Path) -> Any:
    with file.open("rb") as opened:
        return _ArraysOnly(opened, encoding="latin1").load()
