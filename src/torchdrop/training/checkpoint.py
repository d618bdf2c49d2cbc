"""Saves and loads checkpoints, and tells whether one is whole."""

from __future__ import annotations

import json
import shutil
import zipfile
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchdrop.errors import TorchdropError
from torchdrop.storage import commit
from torchdrop.training import distributed

if TYPE_CHECKING:  # a run folder is checked before torch is imported
    from torch import nn

    from torchdrop.training.loop import LoopState, TrainingLoop

WEIGHTS = "model.safetensors"
_CHECKSUMS = "checksums.json"
_OPTIMIZER = "optimizer.pt"
_SCALER = "scaler.pt"
_STATE = "trainer_state.json"
_ALWAYS = (WEIGHTS, _OPTIMIZER, _STATE)


class Checkpoints:
    """The checkpoints of one run. Their files are laid out as those of transformers' Trainer."""

    def __init__(self, folder: Path, model: nn.Module) -> None:
        self._folder, self._model = folder, model

    def save(self, loop: TrainingLoop, log: list[dict[str, Any]], best_step: int | None) -> None:
        """Write a checkpoint, and then delete the earlier ones, except that of ``best_step``.

        All processes must call this together.

        Raises:
            TorchdropError: If it cannot be written. The earlier checkpoints are then as they were.
        """
        from safetensors import SafetensorError

        state, partial = loop.state_dict(), self._folder / "partial"
        generators = distributed.gather([state["random"]])
        with distributed.fail_together():
            if not distributed.is_writer():
                return
            try:
                shutil.rmtree(partial, ignore_errors=True)
                self._write(partial, state, generators, log)
                commit(partial, self._folder / f"checkpoint-{loop.step}")
            except (OSError, RuntimeError, SafetensorError) as error:
                shutil.rmtree(partial, ignore_errors=True)
                raise TorchdropError(
                    f"A checkpoint could not be written to {self._folder}. If the disk is full, "
                    f"make room, and repeat the command to resume the run. The cause: {error}"
                ) from None
            for checkpoint in saved_in(self._folder):
                if step_of(checkpoint) not in (loop.step, best_step):
                    # Renamed first, so that a kill cannot leave half of one.
                    shutil.rmtree(checkpoint.rename(partial))

    def _write(
        self, folder: Path, state: LoopState, generators: list[Any], log: list[dict[str, Any]]
    ) -> None:
        import torch
        from safetensors.torch import save_model

        folder.mkdir(parents=True)
        save_model(self._model, str(folder / WEIGHTS))
        torch.save(state["optimizer"], folder / _OPTIMIZER)
        if state["scaler"]:
            torch.save(state["scaler"], folder / _SCALER)
        for name, own in zip(_random_files(len(generators)), generators, strict=True):
            torch.save(own, folder / name)
        callbacks = {"TrainerCallback": {"handles": state["handles"]}}
        record = {"global_step": state["step"], "log_history": log, "stateful_callbacks": callbacks}
        (folder / _STATE).write_text(json.dumps(record), "utf-8")
        write_checksums(folder)

    def resume(self, loop: TrainingLoop) -> list[dict[str, Any]]:
        """Put the model and the loop at the last checkpoint, if any. Return the log up to there."""
        if not (saved := saved_in(self._folder)):
            return []
        last, own = saved[-1], _random_files(distributed.count())[distributed.rank()]
        record = json.loads((last / _STATE).read_bytes())
        self.load_weights(step_of(last))
        loop.load_state_dict(
            {
                "step": record["global_step"],
                "optimizer": _load(last / _OPTIMIZER),
                "scaler": _load(last / _SCALER) if (last / _SCALER).exists() else {},
                "handles": record["stateful_callbacks"]["TrainerCallback"]["handles"],
                "random": _load(last / own),
            }
        )
        return record["log_history"]

    def load_weights(self, step: int) -> None:
        from safetensors.torch import load_model

        load_model(self._model, self.require(step) / WEIGHTS)

    def require(self, step: int) -> Path:
        """Return the checkpoint that ``--keep best`` needs, or raise a ``TorchdropError``."""
        if not (checkpoint := self._folder / f"checkpoint-{step}").is_dir():
            raise TorchdropError(
                f"{checkpoint}, which held the best weights so far, is gone. Put it back, or "
                f"delete {self._folder} to start again."
            )
        return checkpoint


def _random_files(processes: int) -> list[str]:
    return [f"rng_state_{i}.pth" for i in range(processes)] if processes > 1 else ["rng_state.pth"]


def _load(file: Path) -> Any:
    """Read a file of ``torch.save`` without running code. NumPy's random state is an array."""
    import numpy as np
    import torch

    rebuild: Any = np.empty(0).__reduce__()[0]
    with torch.serialization.safe_globals([rebuild, np.ndarray, np.dtype, np.dtypes.UInt32DType]):
        return torch.load(file, "cpu", weights_only=True)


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
        files = (checkpoint / name for name in (*_ALWAYS, *_random_files(processes)))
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
