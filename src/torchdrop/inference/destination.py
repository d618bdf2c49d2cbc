"""Keeps a command's ``--out`` from replacing a file that a run was made from, or one of its own."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torchdrop.data.formats.excel import split_sheet
from torchdrop.data.formats.parallel import find_stem, language_file
from torchdrop.data.readers import read_table
from torchdrop.data.table import name_key
from torchdrop.errors import TorchdropError

_DATA_FLAGS = ("train", "eval", "test", "unlabelled")


def check_not_an_input(out: Path, read: list[Path], run: Path, result: Mapping[str, Any]) -> None:
    """Refuse an ``out`` that is an input that was ``read``, or a file or the data of the run."""
    if not out.exists():
        return
    roles = {run / name: "part of the run" for name in result["files"]}
    roles |= {split_sheet(path)[0]: "the input" for path in read}
    data = dict(_data_of(result["settings"]))
    # The run stores its paths as they were given, and not the folder that they were given in.
    for base in (Path.cwd(), *run.absolute().parents):
        for path, role in data.items():
            roles |= dict.fromkeys(_files_of(base / path, result["settings"]), role)
    for path, role in roles.items():
        if path.exists() and any(map(path.samefile, (out, *out.resolve().parents))):
            raise TorchdropError(
                f"--out {out} is {'in ' * path.is_dir()}{role}. Choose another file."
            )


def check_out(out: Path | None, read: Path, run: Path, result: Mapping[str, Any]) -> None:
    """Refuse an ``out`` for predictions that is an input, or looks like the run's data."""
    if out is None or not out.exists():
        return
    check_not_an_input(out, [read], run, result)
    columns = _column_names(out)
    if {"prediction", "confidence"} <= columns:
        return
    for path, role in _data_of(result["settings"]):
        if any(
            out.samefile(file)
            for file in _files_of(out.with_name(path.name or "_"), result["settings"])
        ):
            raise TorchdropError(f"--out {out} has the name of {role}. Choose another file.")
    if {
        name_key(name)
        for name in (*result["columns"]["inputs"], result["columns"].get("label", ""))
    } <= columns:
        raise TorchdropError(
            f"--out {out} holds labelled rows, with the columns that the run was trained on. "
            "Choose another file."
        )


def _data_of(settings: Mapping[str, Any]) -> Iterator[tuple[Path, str]]:
    for name in _DATA_FLAGS:
        given = settings.get(name) or []
        for path in given if isinstance(given, list) else [given]:
            yield Path(path), f"the run's --{name}"


def _files_of(path: Path, settings: Mapping[str, Any]) -> list[Path]:
    """Return the files that a data flag stands for: also a sheet's workbook, and parallel text."""
    languages = [settings[name] for name in ("source", "target") if settings.get(name)]
    stem = find_stem(path, languages) if languages else None
    files = [language_file(stem, language) for language in languages] if stem else []
    return [file for file in (split_sheet(path)[0], *files) if file and file.exists()]


def _column_names(path: Path) -> set[str]:
    with suppress(TorchdropError):
        return {name_key(column.name) for column in read_table(path).columns}
    return set()
