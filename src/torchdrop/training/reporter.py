"""How a run tells its caller what is going on."""

from __future__ import annotations


class Reporter:
    """Receives a run's events and ignores them. A subclass overrides those that it wants."""

    def fact(self, topic: str, text: str) -> None:
        """Report something that the run inferred or chose."""

    def note(self, text: str) -> None:
        """Report something about the input that the user should check."""

    def progress(self, step: int, steps: int) -> None:
        """Report that ``step`` of ``steps`` updates are done."""

    def logged(self, values: dict[str, float | None]) -> None:
        """Report the latest log entry: the training loss, or the eval metrics."""
