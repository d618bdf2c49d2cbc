"""Copies one run of the recommended arm to ``best/``, ready for ``predict``."""

from __future__ import annotations

import shlex
import shutil
from functools import partial
from pathlib import Path
from typing import Any

from torchdrop.study.comparison.arms import folder_name
from torchdrop.study.comparison.collecting import read_history
from torchdrop.training.folder import RunFolder, read_result


def copy_best(run: Path, out: Path) -> str:
    """Copy a run to ``best/``, unless that would lose a model. Return what the user should know."""
    best = out / "best"
    result, earlier = read_result(run), read_result(best)
    assert result is not None
    ready = f"{best}, ready for `torchdrop predict`"
    if result == earlier and (best / "model").is_dir():
        return ready
    if earlier and (best / "model").is_dir() and not _has_other_copy(earlier, out):
        return (
            f"{best} is NOT the recommended run. It holds the only copy of another model, and was "
            "left alone: move it, and repeat this command."
        )
    has_model = (run / "model").is_dir()
    if has_model or earlier:  # an earlier recommendation must not stay there
        folder = RunFolder(best, overwrite=True)
        with folder.claim():
            save = partial(_copy, run / "model") if has_model else None
            arrays = {file.name: file.read_bytes() for file in run.glob("*.npz")}
            folder.publish(result, read_history(run), save, extras=arrays)
    if has_model:
        return ready
    config = shlex.quote(str(run / "result.json"))
    return f"not kept. To train it: torchdrop train --config {config} --out DIR"


def _has_other_copy(result: dict[str, Any], out: Path) -> bool:
    runs = (out / "runs" / folder_name(result["method"])).glob("seed-*")
    return any(read_result(run) == result and (run / "model").is_dir() for run in runs)


def _copy(source: Path, destination: Path) -> None:
    shutil.copytree(source, destination)
