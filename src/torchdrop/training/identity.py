"""A run's identity: the settings, data and model that must be unchanged for it to resume."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from torchdrop.data.corpus import Corpus
from torchdrop.settings import Settings, TrainingSettings, flag
from torchdrop.tasks.registry import task_of
from torchdrop.training import distributed

DATA_KEY = "its data"
"""The key of the data's digest. Each key is worded as an error message names it."""
LEFT_KEY = "left to the run"
"""The key of the flags that the user did not give. It is stored, and never compared."""

_DEFAULTS = Settings(model="", train=Path(), method="").to_json()
_FORMER_DEFAULTS: dict[str, Callable[[Any], bool]] = {
    "lr": lambda value: value == 1e-4,
    "max_length": lambda value: value <= 512,
}
"""For folders without `LEFT_KEY`: whether a value may be a default that has changed since."""


def _meant_when_missing(stored: Mapping[str, Any]) -> dict[str, Any]:
    """What a folder from before a flag existed was written with, where that is not its default."""
    return {
        "copies": "anywhere",
        "read_as": "pair",
        "features": "pooled",
        "long_texts": "cut",
        "max_grad_norm": 0.0 if stored.get("--optimizer") == "sgd" else 1.0,
    }


def differences(stored: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    """Return the keys in which two identities differ.

    A flag that ``stored`` lacks was added in a later release, and counts as what it meant then.
    """
    defaults = _DEFAULTS | _meant_when_missing(stored)
    before = {flag(name): value for name, value in defaults.items()} | dict(stored)
    return [
        key
        for key, value in current.items()
        if key != LEFT_KEY
        and value != before.get(key)
        and (value not in (None, "") or stored.get(key) not in (None, ""))
    ]


def left_to_the_run(given: Settings, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entry that lets `resumed` tell a run's own choices from those of its user."""
    names = ["copies", *(field.name for field in fields(TrainingSettings))]
    left = {flag(name) for name in names if getattr(given, name) is None}
    return {LEFT_KEY: sorted({*left, *stored.get(LEFT_KEY, ())})}


def resumed(
    given: Settings, stored: Mapping[str, Any], corpus: Corpus, guess: bool = True
) -> Settings:
    """Fill in what ``given`` leaves open with the choices that a stored run made for itself.

    So a default may change without locking a folder. A flag that the user gave then and omits now
    is not filled in, and shows as a difference. Older folders do not say which flags were given,
    and ``guess`` takes whatever may be a former default for one.
    """
    if not stored:
        return given
    own = {flag(name): name for name in vars(given)}
    chosen: dict[str, Any]
    chosen = {own[key]: stored.get(key) for key in stored.get(LEFT_KEY, ()) if key in own}
    chosen |= {k: was for k, was in _meant_when_missing(stored).items() if flag(k) not in stored}
    if LEFT_KEY not in stored:
        for name, was_default in _FORMER_DEFAULTS.items():
            if guess and (value := stored.get(flag(name))) and was_default(value):
                chosen[name] = value
        if stored.get("--prefix") is None:
            chosen["prefix"] = ""
    if len(corpus.input_columns) != 2:  # there is only one way to read them
        chosen.pop("read_as", None)
    if "prefix" not in task_of(corpus).flags:
        chosen.pop("prefix", None)
    if given.head != "probe" or "read_as" not in task_of(corpus).flags:
        chosen.pop("features", None)
        chosen.pop("long_texts", None)
    return replace(given, **{k: v for k, v in chosen.items() if getattr(given, k) is None})


def asks_for_another(given: Settings, stored: Mapping[str, Any], corpus: Corpus) -> bool:
    """Return whether the data or a given flag differs, which needs no model to tell."""
    defaults = {flag(name): value for name, value in _DEFAULTS.items()}
    current = identity(given, corpus)
    return any(current[key] != defaults.get(key) for key in differences(stored, current))


def identity(settings: Settings, corpus: Corpus) -> dict[str, Any]:
    """Return what must be unchanged for a resume. Files count by their content, not their path."""
    data = ("train", "eval", "test", "unlabelled", "text", "label", "task", "as_written")
    left_out = (*data, "workers", "plugin", "report_to")
    identity = {flag(k): v for k, v in settings.to_json().items() if k not in left_out}
    identity["--copies"] = settings.copies or "together"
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
