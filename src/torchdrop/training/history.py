"""A run's log, with its two clocks: the lines of history.jsonl, and the best step."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from torchdrop.scoring.metrics import Metric
from torchdrop.training import distributed

_TIMINGS = ("_runtime", "_per_second", "_preparation_time")
"""Earlier checkpoints hold these, and history.jsonl does not."""


class History:
    """The entries that a run has logged. Its clocks go on from the last of ``entries``."""

    def __init__(self, entries: list[dict[str, Any]], device: str) -> None:
        self.entries, self._device = entries, device
        last = entries[-1] if entries else {}
        # Where one thread does all the work, its own time is not inflated by other programs.
        alone = device == "cpu" and torch.get_num_threads() == distributed.count() == 1
        self._step_clock = time.process_time if alone else time.monotonic
        self._began = time.monotonic() - last.get("seconds", 0)
        self._steps_began = self._step_clock()
        self.train_seconds: float = last.get("train_seconds", 0.0)
        """The time that the steps took, up to the last time that they were paused."""

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    @contextmanager
    def steps_paused(self) -> Iterator[None]:
        """Wait for the device, and keep the time of the block out of ``train_seconds``."""
        if self._device != "cpu":
            torch.accelerator.synchronize()
        self.train_seconds += self._step_clock() - self._steps_began
        yield
        self._steps_began = self._step_clock()

    def add(self, step: int, epoch: float, values: Mapping[str, float | None]) -> dict[str, Any]:
        """Log values, and return them with the times and the epoch."""
        times = {"seconds": round(self.seconds, 3), "train_seconds": round(self.train_seconds, 4)}
        entry = {**values, **times, "epoch": epoch}
        self.entries.append({**entry, "step": step})
        return entry

    def lines(self) -> list[dict[str, Any]]:
        """Merge the entries into one line per step."""
        lines: dict[int, dict[str, Any]] = {}
        for entry in self.entries:
            line = lines.setdefault(entry["step"], {"step": entry["step"]})
            for name, value in entry.items():
                if name.endswith(_TIMINGS):
                    continue
                # The loop's loss is a mean since the last line; the handle's is of this step.
                name = "mean_loss" if name == "loss" else name.removeprefix("torchdrop/")
                line[name] = value if value is None or math.isfinite(value) else None
        return list(lines.values())

    def best_step(self, metric: Metric) -> int | None:
        """Return the first step with the best eval score, or None if no score is defined."""
        key, sign = f"eval_{metric.name}", -1 if metric.lower_is_better else 1
        scored = [entry for entry in self.entries if entry.get(key) is not None]
        return max(scored, key=lambda entry: sign * entry[key])["step"] if scored else None
