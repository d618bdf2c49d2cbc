"""Which pass the model is set up for, in forward and again in backward."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torchdrop.engine import autograd
from torchdrop.engine.stage import Assignments, Stage


class Switch:
    """Keeps at most one stage's assignments in force. With none, the model is at rest."""

    def __init__(self) -> None:
        self.open: list[Stage] = []
        self.replayed: Stage | None = None
        self.at_rest = True
        self._made = Assignments()

    @contextmanager
    def showing(self, stage: Stage) -> Iterator[None]:
        self.open.append(stage)
        try:
            self.settle()
            yield
        finally:
            self.open.remove(stage)
            self.settle()
            stage.release()

    def settle(self) -> None:
        """Return to the innermost open pass, or to rest."""
        self._show(self.open[-1] if self.open else None, replay=False)

    def replay_in_backward(self, stage: Stage, output: Any, since: int) -> None:
        """Set the pass up again when backward reaches its output, for checkpoints to recompute.

        Autograd runs newer nodes first, so it finishes one pass before it enters the one before.
        """

        def replay() -> None:
            if self.replayed is not stage:
                self._show(stage, replay=True)
                autograd.after_backward(self.settle)

        autograd.on_backward(output, replay, since=since)

    def _show(self, stage: Stage | None, *, replay: bool) -> None:
        self._made.undo()
        self.replayed = stage if replay else None
        self.at_rest = stage is None
        if stage is not None:
            self._made = stage.enact(replay=replay)
