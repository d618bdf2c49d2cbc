"""What a runner tells its caller about a job."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torchdrop.errors import TorchdropError


@dataclass(frozen=True)
class Progressed:
    """A job has done ``step`` of its ``steps``. It is sent about once a second."""

    job_id: int
    step: int
    steps: int


@dataclass(frozen=True)
class Ended:
    """A job has returned or failed. It is each job's last event."""

    job_id: int
    result: Any = None
    error: str | None = None
    error_type: type[TorchdropError] | None = None
    """The class of an error that torchdrop raised. It is None for other errors and for a crash."""
    warnings: tuple[str, ...] = ()
    """The job's notes, and the messages of its ``TorchdropWarning``s, each once."""


Event = Progressed | Ended
