"""Everything that decides a run. Where it is written is no part of that."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from torchdrop.errors import TorchdropError

TaskName = Literal["classification", "regression"]
Precision = Literal["auto", "fp32", "bf16", "fp16"]
ClassWeight = Literal["balanced"]
Keep = Literal["best", "last"]


@dataclass(frozen=True)
class Settings:
    """Each field is a flag of ``torchdrop train``. None leaves the choice to the run."""

    model: str
    train: Path
    method: str
    eval: Path | None = None
    test: Path | None = None
    text: tuple[str, ...] = ()
    label: str | None = None
    task: TaskName | None = None
    metric: str | None = None
    epochs: float | None = None
    max_steps: int | None = None
    lr: float | None = None
    batch_size: int | None = None
    accumulate: int = 1
    max_length: int | None = None
    limit: int | None = None
    seed: int = 0
    precision: Precision = "auto"
    class_weight: ClassWeight | None = None
    keep: Keep = "last"

    def __post_init__(self) -> None:
        for name in "epochs", "max_steps", "lr", "batch_size", "accumulate", "max_length", "limit":
            value = getattr(self, name)
            if value is not None and not 0 < value < math.inf:
                raise TorchdropError(f"{flag(name)} must be a number above 0, not {value}.")
        if not 0 <= self.seed < 2**32:
            raise TorchdropError(f"--seed must be from 0 to {2**32 - 1}, not {self.seed}.")
        if len(self.text) > 2:
            raise TorchdropError("--text can be given once, or twice for pairs.")

    def to_json(self) -> dict[str, Any]:
        paths = {name: str(value) for name, value in vars(self).items() if isinstance(value, Path)}
        return {**asdict(self), **paths, "text": list(self.text)}


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")
