"""How a run tells its caller what is going on."""

from __future__ import annotations


class Reporter:
    """Says nothing. The terminal, or a study of many runs, overrides what it wants to show."""

    def fact(self, topic: str, text: str) -> None:
        """Something that the run inferred or chose."""

    def note(self, text: str) -> None:
        """Something about the input that the user should check."""

    def progress(self, step: int, steps: int) -> None:
        """Training has done ``step`` updates of ``steps``."""

    def logged(self, values: dict[str, float | None]) -> None:
        """The latest loss or eval metrics."""
