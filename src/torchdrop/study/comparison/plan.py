"""What a comparison's folder is for, and where each of its runs lies."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from torchdrop.errors import TorchdropError
from torchdrop.storage import write_atomically
from torchdrop.study.comparison.arms import folder_name
from torchdrop.training.folder import read_result

FORMAT = 1
PLAN_FILE = "plan.json"
_LOCK = ".torchdrop-lock"


class RunId(NamedTuple):
    """One run of a comparison."""

    method: str
    seed: int
    fold: int | None = None

    def __str__(self) -> str:
        return f"{self.method}, seed {self.seed}" + (f", fold {self.fold}" if self.fold else "")

    def path(self, out: Path) -> Path:
        name = f"seed-{self.seed}" + (f"-fold-{self.fold}" if self.fold else "")
        return out / "runs" / folder_name(self.method) / name

    def failure(self, out: Path) -> dict[str, Any] | None:
        """Its ``error``, and whether that is ``final``: whether trying again would repeat it."""
        with suppress(OSError, ValueError):
            if read_result(self.path(out)) is None:
                return json.loads(self._record(out).read_bytes())
        return None

    def record(self, out: Path, error: str | None, final: bool = False) -> None:
        if error is None:
            self._record(out).unlink(missing_ok=True)
            return
        self.path(out).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(self._record(out), json.dumps({"error": error, "final": final}).encode())

    def _record(self, out: Path) -> Path:
        return self.path(out).with_suffix(".failed.json")


@dataclass(frozen=True)
class Plan:
    """Arms and seeds are only ever added, so that no result can be left out after it was seen."""

    arms: list[str]
    seeds: list[int]
    baseline: str
    metric: str
    folds: int | None
    identity: dict[str, Any]
    """What all runs share, by the names that an error gives them."""
    settings: dict[str, Any]
    about: dict[str, str]
    notes: list[str]
    same: dict[str, str] = field(default_factory=dict)
    """Arms that would repeat another arm's runs to the last bit, and so use those."""
    published: dict[str, float] = field(default_factory=dict)

    def slots(self, arm: str, seed: int) -> list[RunId]:
        folds = range(1, self.folds + 1) if self.folds else [None]
        return [RunId(self.same.get(arm, arm), seed, fold) for fold in folds]

    def all_slots(self) -> list[RunId]:
        """Seed by seed, so that a comparison cut short has whole pairs."""
        return list({s: 0 for seed in self.seeds for a in self.arms for s in self.slots(a, seed)})

    def save(self, out: Path) -> None:
        text = json.dumps({"format": FORMAT, **asdict(self)}, indent=2)
        write_atomically(out / PLAN_FILE, f"{text}\n".encode())

    @classmethod
    def load(cls, out: Path) -> Plan | None:
        if not (out / PLAN_FILE).exists():
            return None
        try:
            values = json.loads((out / PLAN_FILE).read_bytes())
            if values.pop("format") == FORMAT:
                return cls(**values)
        except (OSError, ValueError, TypeError, KeyError, AttributeError):
            pass
        raise TorchdropError(
            f"{out / PLAN_FILE} is damaged, another tool's, or from a newer torchdrop. "
            "Choose another folder, or upgrade torchdrop."
        )


@contextmanager
def lock_comparison(out: Path) -> Iterator[None]:
    """Hold the folder for one comparison. If nothing comes of it, no new folder is left."""
    created = [path for path in (out, *out.parents) if not path.exists()]
    lock = FileLock(out / _LOCK)
    try:
        out.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0)
    except Timeout:
        raise TorchdropError(f"Another comparison is writing to {out} now.") from None
    except OSError as error:
        cause = "it is a file" if out.is_file() else error.strerror
        raise TorchdropError(f"{out} cannot be used as a folder: {cause}.") from None
    try:
        yield
    finally:
        lock.release()
        with suppress(OSError):
            (out / _LOCK).unlink(missing_ok=True)
            for path in created:
                path.rmdir()
