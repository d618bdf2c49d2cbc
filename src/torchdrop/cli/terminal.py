"""Shows a run in the terminal: facts, notes and a progress bar."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from torchdrop.report.escaping import plain
from torchdrop.training import distributed
from torchdrop.training.reporter import Reporter, warnings_as_notes

_SHOWN = {
    "loss": "loss",
    "eval_accuracy": "accuracy",
    "eval_pearson": "pearson",
    "eval_bleu": "bleu",
}
_SECONDS_BETWEEN_LINES = 60


class Terminal(Reporter):
    """Results go to standard output; progress and notes go to standard error."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(elapsed_when_finished=True),
            TextColumn("{task.fields[latest]}"),
            console=self._console,
            refresh_per_second=2,
            speed_estimate_period=300,
            disable=not self._console.is_interactive,
            redirect_stdout=sys.stdout.isatty(),  # or results would leave a file for the terminal
        )
        # A step and its time: where progress began, and where the last plain line was written.
        self._first = self._last_line = (0, 0.0)
        self._latest: dict[str, str] = {}

    def fact(self, topic: str, text: str) -> None:
        print(f"{topic:<9} {plain(text)}", flush=True)

    def note(self, text: str) -> None:
        if distributed.is_writer():  # the library warns in every process
            self._console.print(f"Note: {plain(text)}", style="yellow", emoji=False)

    def progress(self, step: int, steps: int) -> None:
        latest = "  ".join(self._latest.values())
        if not self._bar.task_ids:
            self._bar.add_task(self._title, total=steps, completed=step, latest=latest)
            self._bar.start()
            self._first = self._last_line = (step, time.monotonic())
            return
        self._bar.update(self._bar.task_ids[0], completed=step, latest=latest)
        if self._bar.disable:
            self._write_line(step, steps, latest)

    def _write_line(self, step: int, steps: int, latest: str) -> None:
        """Write a plain line at each tenth and each minute, since a file cannot show a bar."""
        now, (last_step, last_time) = time.monotonic(), self._last_line
        is_new_tenth = step * 10 // steps > last_step * 10 // steps
        if step <= last_step or not (is_new_tenth or now - last_time >= _SECONDS_BETWEEN_LINES):
            return
        self._last_line = step, now
        elapsed = now - self._first[1]
        times = f"{timedelta(seconds=round(elapsed))} elapsed"
        if step < steps:
            left = elapsed * (steps - step) / (step - self._first[0])
            times += f", {timedelta(seconds=round(left))} left"
        parts = (f"{self._title} {step}/{steps}", latest, times)
        print("  ".join(filter(None, parts)), file=sys.stderr, flush=True)

    def logged(self, values: dict[str, float | None]) -> None:
        for key, name in _SHOWN.items():
            if values.get(key) is not None:
                self._latest[key] = f"{name} {values[key]:.3f}"
        for task in self._bar.task_ids:
            self._bar.update(task, latest="  ".join(self._latest.values()))

    def close(self) -> None:
        if not self._bar.disable:
            self._bar.stop()


@contextmanager
def terminal(title: str = "Step") -> Iterator[Terminal]:
    """Yield a reporter for the terminal, which also shows torchdrop's warnings as notes."""
    shown = Terminal(title)
    with warnings_as_notes(shown.note):
        try:
            yield shown
        finally:
            shown.close()
