"""How a run tells its caller what is going on."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torchdrop.errors import TorchdropWarning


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


@contextmanager
def warnings_as_notes(note: Callable[[str], None]) -> Iterator[None]:
    """Pass torchdrop's warnings to ``note``, and restore the warning filters afterwards."""
    show_other = warnings.showwarning

    def show(message: Any, category: type[Warning], *args: Any, **kwargs: Any) -> None:
        if issubclass(category, TorchdropWarning):
            note(str(message))
        else:
            show_other(message, category, *args, **kwargs)

    with warnings.catch_warnings():
        warnings.showwarning = show
        yield
