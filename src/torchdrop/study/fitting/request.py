"""What the user asked ``fit`` for."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torchdrop.errors import TorchdropError, suggest
from torchdrop.settings import FLAGS, Settings, flag

DEFAULT_BUDGET = "10m"
# fit holds rows out and evaluates by its own rules, and takes --model more than once.
_NOT_TAKEN = (
    "model",
    "train",
    "eval",
    "holdout",
    "fold",
    "keep",
    "eval_every",
    "report_to",
    "patience",
    "compile",
)
SETTINGS = [name for name in FLAGS if name not in _NOT_TAKEN]
"""The fields of ``Settings`` that ``fit`` takes as flags."""
_FOR_FINE_TUNING = (
    *("method", "strength", "lr", "epochs", "max_steps", "optimizer", "schedule", "warmup"),
    *("weight_decay", "label_smoothing", "augment", "probe_temperature"),
)


@dataclass(frozen=True)
class FitRequest:
    """The arguments of one ``fit``.

    Attributes:
        budget: Seconds of wall time.
        models: The models to try. With none, the task suggests some.
        given: The training flags that the user gave, by field name. The search holds them fixed.
        fine_tune: Whether to go on after the frozen step.
    """

    train: Path
    out: Path
    budget: float
    models: tuple[str, ...] = ()
    given: Mapping[str, Any] = field(default_factory=dict)
    jobs: int | None = None
    ray: str | None = None
    overwrite: bool = False
    fine_tune: bool = True

    def __post_init__(self) -> None:
        for name in self.given:
            if name not in SETTINGS:
                raise TorchdropError(f"fit has no setting {name!r}.{suggest(name, SETTINGS)}")
        if self.jobs is not None and self.jobs < 1:
            raise TorchdropError(f"--jobs must be 1 or more, not {self.jobs}.")
        unused = [flag(name) for name in _FOR_FINE_TUNING if name in self.given]
        unused += ["--head random"] if self.given.get("head") == "random" else []
        if unused and not self.fine_tune:
            raise TorchdropError(
                f"--no-fine-tune leaves the model frozen, so {unused[0]} would do nothing. Leave "
                "one of the two out."
            )

    def arguments(self) -> list[str]:
        """Return the words after ``torchdrop fit`` that repeat it, less its budget and folder."""
        words = [str(self.train)]
        for name, value in {
            "model": self.models,
            **self.given,
            "jobs": self.jobs,
            "ray": self.ray,
            "no_fine_tune": not self.fine_tune,
        }.items():
            if isinstance(value, bool):
                words += [flag(name)] if value else []
            elif value is not None:
                for item in value if isinstance(value, tuple) else [value]:
                    words += [flag(name), str(item)]
        return words

    def settings(self, model: str = "") -> Settings:
        """Return the given flags as settings, with the defaults of ``train`` for the rest."""
        return Settings(**{"model": model, "train": self.train, "method": "default", **self.given})


def default_folder(train: Path) -> Path:
    """Return ``runs/`` and the data's name."""
    return Path("runs") / (re.sub(r"[^\w.-]+", "-", train.stem).strip("-.") or "fit")
