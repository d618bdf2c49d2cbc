"""The journal of ``study.compare``: the scores that the user's function has returned so far."""

from __future__ import annotations

import json
from pathlib import Path
from typing import NamedTuple

from torchdrop.errors import TorchdropError
from torchdrop.storage import write_atomically

JOURNAL = "calls.jsonl"


class ScoreRecord(NamedTuple):
    """One line of the journal."""

    method: str
    seed: int
    metric: str
    score: float | list[float]
    seconds: float


class Journal:
    """Keeps the scores. With a folder, it writes each as it arrives, to survive a crash."""

    def __init__(self, folder: Path | None, metric: str) -> None:
        self.file, self.metric = folder / JOURNAL if folder else None, metric
        try:
            self._lines = self.file.read_bytes() if self.file and self.file.exists() else b""
            self.records = [ScoreRecord(**json.loads(line)) for line in self._lines.splitlines()]
        except (OSError, ValueError, TypeError):
            raise TorchdropError(
                f"{self.file} is damaged, or another tool's. Move it, or choose another folder."
            ) from None
        if self.records and self.records[0].metric != metric:
            raise TorchdropError(
                f"{self.file} holds scores of {self.records[0].metric!r}, not of {metric!r}. "
                "Choose another folder."
            )

    def add(
        self, method: str, seed: int, score: float | list[float], seconds: float
    ) -> ScoreRecord:
        self.records.append(record := ScoreRecord(method, seed, self.metric, score, seconds))
        if self.file:
            self._lines += f"{json.dumps(record._asdict())}\n".encode()
            write_atomically(self.file, self._lines)
        return record
