"""Tells whether a checkpoint is whole. Trainer would resume from a part of one in silence."""

from __future__ import annotations

import json
import zipfile
import zlib
from pathlib import Path

WEIGHTS = "model.safetensors"
_CHECKSUMS = "checksums.json"
_ALWAYS = (WEIGHTS, "optimizer.pt", "scheduler.pt", "trainer_state.json")


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))


def saved_in(folder: Path) -> list[Path]:
    """Return the checkpoints, oldest first. A copy such as ``checkpoint-4.bak`` is not one."""
    found = folder.glob("checkpoint-*")
    return sorted((p for p in found if p.name.removeprefix("checkpoint-").isdecimal()), key=step_of)


def write_checksums(checkpoint: Path) -> None:
    sums = {file.name: _checksum(file) for file in checkpoint.iterdir() if file.is_file()}
    (checkpoint / _CHECKSUMS).write_text(json.dumps(sums), "utf-8")


def damaged_file(checkpoint: Path, processes: int) -> Path | None:
    """Return the first file that is missing or has changed, if there is one."""
    try:
        sums = dict(json.loads((checkpoint / _CHECKSUMS).read_bytes()))
    except FileNotFoundError:  # format 1 has none
        ranks = [f"_{rank}" for rank in range(processes)] if processes > 1 else [""]
        files = (checkpoint / n for n in (*_ALWAYS, *(f"rng_state{rank}.pth" for rank in ranks)))
        return next((file for file in files if not (file.is_file() and _opens(file))), None)
    except (ValueError, TypeError):
        return checkpoint / _CHECKSUMS
    for name in dict.fromkeys((*_ALWAYS, *sums)):
        if not (file := checkpoint / name).is_file() or _checksum(file) != sums.get(name):
            return file
    return None


def _checksum(file: Path) -> int:
    total = 0
    with file.open("rb") as opened:
        while part := opened.read(2**22):
            total = zlib.crc32(part, total)
    return total


def _opens(file: Path) -> bool:
    from safetensors import SafetensorError, safe_open

    try:
        if file.suffix == ".json":
            return isinstance(json.loads(file.read_bytes()), dict)
        if file.name == WEIGHTS:
            with safe_open(file, "numpy"):
                return True
        with zipfile.ZipFile(file) as archive:  # as torch.save writes
            return archive.testzip() is None
    except (ValueError, SafetensorError, zipfile.BadZipFile):
        return False
