"""A comparison's plan, which lists its arms, seeds and settings, and the folders of its runs."""

from __future__ import annotations

import json
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from torchdrop.errors import TorchdropError
from torchdrop.storage import lock_folder, read_versioned, write_atomically, write_versioned
from torchdrop.study.comparison.arms import folder_name
from torchdrop.study.comparison.statistics import OWN
from torchdrop.training.folder import read_result

FORMAT = 1
PLAN_FILE = "plan.json"


class Failure(NamedTuple):
    """Why a run has no result."""

    error: str
    final: bool
    """Whether another try would fail in the same way."""


class RunId(NamedTuple):
    """Names one run of a comparison."""

    method: str
    seed: int
    fold: int | None = None

    def __str__(self) -> str:
        return f"{self.method}, seed {self.seed}" + (f", fold {self.fold}" if self.fold else "")

    def path(self, out: Path) -> Path:
        """Return the run's folder in the comparison's folder ``out``."""
        name = f"seed-{self.seed}" + (f"-fold-{self.fold}" if self.fold else "")
        return out / "runs" / folder_name(self.method) / name

    def read_failure(self, out: Path) -> Failure | None:
        """Return the recorded failure, unless the run has finished since."""
        with suppress(OSError, ValueError, TypeError):
            if read_result(self.path(out)) is None:
                return Failure(**json.loads(self._failure_file(out).read_bytes()))
        return None

    def write_failure(self, out: Path, failure: Failure) -> None:
        self.path(out).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(self._failure_file(out), json.dumps(failure._asdict()).encode())

    def clear_failure(self, out: Path) -> None:
        self._failure_file(out).unlink(missing_ok=True)

    def _failure_file(self, out: Path) -> Path:
        return self.path(out).with_suffix(".failed.json")


@dataclass(frozen=True)
class Plan:
    """The content of ``plan.json``.

    Arms and seeds are only ever added, so that no result can be left out after it was seen.
    """

    arms: list[str]
    seeds: list[int]
    baseline: str
    metric: str
    folds: int | None
    identity: dict[str, Any]
    """The part of a run's identity that all runs share."""
    settings: dict[str, Any]
    about: dict[str, str]
    notes: list[str]
    same: dict[str, str] = field(default_factory=dict)
    """Maps an arm that would repeat another arm's runs exactly to that arm, whose runs it uses."""
    published: dict[str, float] = field(default_factory=dict)
    frozen: dict[str, float | None] | None = None
    """The scores of a linear head on the frozen model, by metric, if they were measured."""
    rule: str = OWN
    """A comparison keeps the rule that it began with. A plan without one is older than pooling."""
    left_out: list[str] = field(default_factory=list)
    """The arms that were asked for, and for which --budget had no time."""
    copies: list[int] | None = None
    """The group of each row that the arms are judged on, if some are copies of each other."""

    def runs(self, arm: str, seed: int) -> list[RunId]:
        """Return the runs that give an arm its score for a seed: one, or one for each fold."""
        folds = range(1, self.folds + 1) if self.folds else [None]
        return [RunId(self.same.get(arm, arm), seed, fold) for fold in folds]

    def all_runs(self) -> list[RunId]:
        """Return the runs seed by seed, so that an interrupted comparison has complete pairs."""
        runs = (run for seed in self.seeds for arm in self.arms for run in self.runs(arm, seed))
        return list(dict.fromkeys(runs))

    def save(self, out: Path) -> None:
        write_versioned(out / PLAN_FILE, asdict(self), FORMAT)

    @classmethod
    def load(cls, out: Path) -> Plan | None:
        """Return the folder's plan, if it has one. Raises ``TorchdropError`` if that is damaged."""
        file = out / PLAN_FILE
        if not file.exists():
            return None
        values = read_versioned(file, FORMAT)
        del values["format"]
        try:
            return cls(**values)
        except TypeError:
            raise TorchdropError(
                f"{file} is damaged or another tool's: its fields are not those of a comparison. "
                "Choose another folder."
            ) from None


def lock_comparison(out: Path) -> AbstractContextManager[None]:
    """Hold a comparison's folder against other processes."""
    return lock_folder(out, ".torchdrop-lock", "comparison")
