"""Chooses how an estimator shows its fit: in a notebook, in the terminal, or by notes alone."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from torchdrop.report.escaping import plain
from torchdrop.report.notebook import NotebookProgress, is_in_notebook
from torchdrop.training.reporter import Reporter


class InNotebook(Reporter):
    def __init__(self) -> None:
        self.output = NotebookProgress()

    def fact(self, topic: str, text: str) -> None:
        if topic != "Saved":  # in a folder that the user never sees
            self.output.add_line(topic, text)

    def note(self, text: str) -> None:
        self.output.add_line("Note", text)

    def progress(self, step: int, steps: int) -> None:
        self.output.show_time(step, steps)


class _Logged(Reporter):
    def note(self, text: str) -> None:
        logging.getLogger("torchdrop").warning(plain(text))


@contextmanager
def reporter_for(verbose: bool | None) -> Iterator[Reporter]:
    if is_in_notebook() and (verbose or verbose is None):
        yield InNotebook()
    elif verbose:
        from torchdrop.cli.terminal import terminal

        with terminal("Seconds") as reporter:
            yield reporter
    else:
        yield _Logged() if verbose is None else Reporter()
