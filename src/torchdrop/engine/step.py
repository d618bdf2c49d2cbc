"""One training step: the objective's passes, one after another."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from torchdrop.engine import autograd, randomness
from torchdrop.engine.method.objective import Outcome, Run
from torchdrop.engine.method.result import Result, widen
from torchdrop.engine.reuse import Recording
from torchdrop.engine.stage import Stage
from torchdrop.engine.state import State
from torchdrop.errors import TorchdropError


class Step:
    """Driven from outside, since a forward hook cannot own the loop.

    While ``run`` is not None: ``begin()``, run the model, ``end(...)``. Then ``finish()``.
    """

    def __init__(self, state: State) -> None:
        self.state = state
        self.watch = state.watch
        self.output: Any = None
        """The output of the first pass with gradients."""
        self._steps = state.objective._step(state.memory)
        self.run: Run | None = next(self._steps)
        self._outcome: Outcome | None = None
        self._recording: Recording | None = None
        self._open = ExitStack()
        self._stage: Stage | None = None
        self._first = self._since = autograd.graph_position()

    def begin(self) -> Stage:
        state, run = self.state, self.run
        assert run is not None
        stage = self._stage = self.watch.layout.stage(run, state.progress)
        if state.objective._head_only:
            self._share_backbone(stage, run)
        with ExitStack() as stack:
            if not run.grad:
                stack.enter_context(autograd.without_graph())
            if run.noisy and not self.watch.layout.changes_nothing:
                stack.enter_context(randomness.seeded(state.model, run.seed))
            stack.enter_context(self.watch.observing(stage, run, state.progress))
            stack.enter_context(state.switch.showing(stage))
            self._open = stack.pop_all()
        self._since = autograd.graph_position()
        return stage

    def abandon(self) -> None:
        """Put the model back to rest after an error, without the checks of a finished pass."""
        error = GeneratorExit()
        self._open.__exit__(type(error), error, None)

    def end(self, output: Any, result: Result | None) -> None:
        """Close the pass. Without a result, the step ends here and has no loss."""
        run, stage = self.run, self._stage
        assert run is not None and stage is not None
        self.watch.confirm_head(output if result is None else result.loss)
        self._open.close()
        if self.watch.true_head is not None:
            self.state.move_head(self.watch.true_head.path)
            self.watch, self._recording = self.state.watch, None
        self.state.switch.replay_in_backward(stage, [output, result], self._since)
        if result is None or (run.grad and self.output is None):
            self.output = output
        if result is None:
            self.run = None
            return
        try:
            loss = widen(result.loss).reshape(())
            self.run = self._steps.send(Result(loss, result.logits, result.mask, result.kind))
        except StopIteration as done:
            self.run, self._outcome = None, done.value

    def finish(self) -> Tensor | None:
        """Keep the metrics, and return the step's loss on mean scale."""
        state, outcome = self.state, self._outcome
        if torch.is_grad_enabled():
            state.count_step()
        if outcome is None:
            state.metrics = {}
            return None
        # Copies, since trainers scale the returned loss in place.
        state.metrics = {
            name: value.detach().clone() if isinstance(value, Tensor) else value
            for name, value in {"loss": outcome.loss, **outcome.metrics}.items()
        }
        if not state.objective._regularises:
            return outcome.loss
        loss = outcome.loss.clone()
        self._insist_on(loss)
        return loss

    def _insist_on(self, loss: Tensor) -> None:
        """Refuse a backward that reaches the model's output, but not by way of this loss."""
        name, switch = type(self.state.objective).__name__, self.state.switch
        reached: list[bool] = []

        def check() -> None:
            if not reached and autograd.backward_is_training():
                switch.settle()
                raise TorchdropError(
                    f"The loss being back-propagated was computed outside the model, so {name} "
                    "would be lost. Back-propagate the `.loss` that the model returns. For another "
                    "loss, pass it to td.apply(..., loss_fn=), or use handle.loss(...)."
                )

        autograd.on_backward(loss, lambda: reached.append(True))
        autograd.on_backward(self.output, check, since=self._first)

    def _share_backbone(self, stage: Stage, run: Run) -> None:
        if not run.noisy:
            self._recording = Recording(self.watch.layout.sites[0].part)
            self._recording.record(stage)
        elif self._recording is not None and not self._recording.replay(stage):
            self.state.warn_once(
                f"{type(self.state.objective).__name__} must run the backbone twice, because "
                f"{self.watch.layout.anatomy.name} changes a module's output in place. The result "
                "is the same. To halve the cost, write `h = h + x` in place of `h += x`."
            )
