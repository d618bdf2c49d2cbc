"""A run's identity: the settings, data and model that must be unchanged for it to resume."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from torchdrop.data.corpus import Corpus
from torchdrop.settings import Settings, flag
from torchdrop.training import distributed

DATA_KEY = "its data"
"""The key of the data's digest. Each key is worded as an error message names it."""


def differences(stored: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    """Return the keys in which two identities differ.

    A flag that ``stored`` lacks was added in a later release. The folder was then written with
    the behaviour of that flag's default, so it differs only if another value is given now.
    """
    defaults = Settings(model="", train=Path(), method="").to_json()
    before = {flag(name): value for name, value in defaults.items()} | dict(stored)
    return [key for key, value in current.items() if before.get(key) != value]


def identity(settings: Settings, corpus: Corpus) -> dict[str, Any]:
    """Return what must be unchanged for a resume. Files count by their content, not their path."""
    data = ("train", "eval", "test", "unlabelled", "text", "label", "task")
    left_out = (*data, "workers", "plugin", "report_to")
    identity = {flag(k): v for k, v in settings.to_json().items() if k not in left_out}
    identity[DATA_KEY] = corpus.digest()
    identity["its number of processes"] = distributed.count()
    if Path(settings.model).is_dir():
        files = sorted(file for file in Path(settings.model).iterdir() if file.is_file())
        identity["--model"] = "a folder"
        identity["its model's files"] = {file.name: _digest(file) for file in files}
    return identity


def _digest(file: Path) -> str:
    status = file.stat()
    return _hash_file(file.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@lru_cache(maxsize=1024)
def _hash_file(file: Path, *version: int) -> str:
    """Hash a file once for each version of it, since a worker does many runs of one model."""
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()
