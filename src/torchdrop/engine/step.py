"""One training step: the objective's passes, one after another."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchdrop.engine.checks.bypass import require_backward_through
from torchdrop.engine.method.distances import to_float32
from torchdrop.engine.method.objective import Default, Objective, Outcome, Pass
from torchdrop.engine.method.result import Result
from torchdrop.engine.patching import randomness
from torchdrop.engine.patching.backbone import BackboneRecording
from torchdrop.engine.patching.common_start import CommonStart
from torchdrop.engine.patching.patch import Patch, running_statistics, without_graph
from torchdrop.engine.recording import is_recorded, refuse_recording
from torchdrop.engine.state import State
from torchdrop.engine.tensors import tensors_in
from torchdrop.engine.torch_internals import (
    compiler_callback,
    graph_position,
    inlined_or_eager,
    uncompiled_frame,
)
from torchdrop.errors import TorchdropError

RunPass = Callable[[Patch], tuple[Any, Result | None]]
"""Runs the model once, while a patch is active. Returns its output, and its loss if it has one."""


class _RepeatStep(Exception):
    """A first pass has shown noise that it could not control, and that the next one will."""


class _RepeatAsOnePass(_RepeatStep):
    """The call has no loss, as when ``update_bn`` refills BatchNorm, and its pass updated none."""


@uncompiled_frame
def run_step(
    state: State, run_pass: RunPass, *, in_model_call: bool, objective: Objective | None = None
) -> tuple[Any, Tensor | None]:
    """Run the objective's passes. This is the only driver: every step of every method is here.

    After any exception, Ctrl-C included, the model is as if the step had never begun. The loop
    stays outside ``Step``'s methods, so that ``torch.compile`` sees the model even where it cannot
    trace the whole step.

    Args:
        in_model_call: True for the model's own call, and False for ``handle.loss``.
        objective: In place of the applied one.

    Returns:
        The output of the first pass with gradients, and the step's loss as a mean over the batch.
    """
    is_compiled = torch.compiler.is_compiling() or compiler_callback() is not None
    step = Step(state, objective or state.objective, in_model_call, is_compiled)
    try:
        while (patch := step.begin_pass()) is not None:
            step.end_pass(*run_pass(patch))
        return step.finish()
    except BaseException as error:
        step.roll_back(error)
        if not isinstance(error, _RepeatStep):
            raise
        objective = Default() if isinstance(error, _RepeatAsOnePass) else objective
    return run_step(state, run_pass, in_model_call=in_model_call, objective=objective)


class Step:
    """The bookkeeping of ``run_step``."""

    @inlined_or_eager
    def __init__(
        self, state: State, objective: Objective, in_model_call: bool, is_compiled: bool
    ) -> None:
        self._state, self._in_model_call, self._is_compiled = state, in_model_call, is_compiled
        self._is_recorded, self._is_traced = is_recorded(), torch.compiler.is_compiling()
        if self._is_recorded:
            state.require_recordable()
        self._placement = state.placement()
        # A step that the compiler gives up on has changed nothing.
        memories = [] if self._is_traced else [state.memory, *state.site_memory.values()]
        self._memories = list(zip(memories, map(dict, memories), strict=True))
        if self._placement.regularizes and torch.is_grad_enabled() and not self._is_traced:
            state.backward_order.require(self._placement.view.parameter_holders)
        self._passes = objective.run_passes(state.memory)
        self._result: Result | None = None
        self._outcome: Outcome | None = None
        self._output: Any = None
        self._is_over = False
        self._patch: Patch | None = None
        self._contexts = ExitStack()
        self._recording: BackboneRecording | None = None
        shares = (
            self._placement.regularizes and in_model_call and not (is_compiled or self._is_recorded)
        )
        self._common = CommonStart() if shares and self._placement.quiet_parts else None
        self._statistics: list[tuple[Tensor, Tensor]] | None = None
        self._first_node = 0 if self._is_traced else graph_position()
        self._carried = self._placement.carried_state if self._placement.regularizes else None
        if self._carried is not None:
            self._carried.begin_step()

    @inlined_or_eager
    def begin_pass(self) -> Patch | None:
        """Patch the model for the objective's next pass. Returns None if there is none."""
        if self._is_over:
            return None
        state, placement = self._state, self._placement
        try:
            self._pass = step = self._passes.send(self._result)  # type: ignore[arg-type]
        except StopIteration as done:
            self._outcome, self._result = done.value, None
            return None
        updates = step.updates_statistics and self._statistics is None
        if updates:
            norms = [] if placement.changes_nothing else placement.view.own_noise.running_norms
            found = running_statistics(norms) if norms else []
            self._statistics = [(buffer, buffer.clone()) for _, _, buffer in found]
        patch = self._patch = state.patch(step, updates_statistics=updates)
        if step.shares_backbone:
            self._share_backbone(patch, step)
        elif self._common is not None:
            self._common.install(patch, placement.quiet_parts, updates_statistics=updates)
        is_returned = step.grad and self._output is None
        if self._carried is not None and not is_returned:
            self._carried.lend(patch, self._recording.replayed() if self._recording else [])
        if not step.grad:
            self._contexts.enter_context(without_graph())
        needs_seed = step.noisy and not placement.changes_nothing
        if needs_seed and (step.seed is not None or randomness.world_size() > 1):
            self._contexts.enter_context(randomness.seeded(state.model, step.seed))
        # A pass that leaves sites out cannot show whether they act.
        self._is_watched = (
            not self._is_recorded
            and step.own_noises
            and bool(step.noisy) in state.first_passes.pending
        )
        if self._is_watched:
            checks = state.first_passes
            self._contexts.enter_context(checks.watching(patch, bool(step.noisy), state.progress))
            if not self._is_compiled:
                self._contexts.enter_context(checks.finding_dropout(patch, state.progress))
        state.switch.push(patch)
        self._since = 0 if self._is_traced else graph_position()
        return patch

    @inlined_or_eager
    def end_pass(self, output: Any, result: Result | None) -> None:
        """Restore the model. Without a result, the step ends here and has no loss."""
        state, patch, checks = self._state, self._patch, self._state.first_passes
        assert patch is not None
        if self._is_watched:
            checks.confirm_head(output if result is None else result.loss)
        state.switch.pop(patch)
        self._contexts.close()
        if self._is_watched and checks.must_repeat:
            raise _RepeatStep
        if result is None and self._statistics is None:
            raise _RepeatAsOnePass
        if checks.true_head is not None:
            state.set_head(checks.true_head.path)
            self._placement, self._recording = state.placement(), None
        if not self._is_traced:  # a compiled graph holds its own recomputation
            outputs, encloses = tensors_in([output, result]), not self._in_model_call
            state.switch.repeat_in_backward(patch, outputs, self._since, encloses_call=encloses)
        if result is None or (self._pass.grad and self._output is None):
            self._output = output
        self._is_over = result is None
        if result is not None and (result.loss.ndim or result.loss.dtype != torch.float32):
            result = replace(result, loss=to_float32(result.loss).reshape(()))
        self._result = result

    @inlined_or_eager
    def finish(self) -> tuple[Any, Tensor | None]:
        state, outcome = self._state, self._outcome
        if self._common is not None:
            self._common.release()
        if self._carried is not None:
            self._carried.end_step()
        if self._is_recorded and not self._is_traced:
            self._refuse_changed_memory()
        if self._is_over:
            state.metrics = {}
            return self._output, None
        if not isinstance(outcome, Outcome) or self._output is None:
            raise TorchdropError(
                f"{type(state.objective).__name__}.run_passes must yield a pass with gradients, "
                "and return an Outcome."
            )
        state.metrics = {
            name: self._copy_of(value) if isinstance(value, Tensor) else value
            for name, value in {"loss": outcome.loss, **outcome.metrics}.items()
        }
        if not self._placement.regularizes:
            return self._output, outcome.loss
        loss = outcome.loss.clone()
        if not self._is_traced:
            outputs = tensors_in(self._output)
            require_backward_through(loss, outputs, self._first_node, state.objective)
        return self._output, loss

    def _copy_of(self, metric: Tensor) -> Tensor:
        """Trainers scale the returned loss in place."""
        # Inductor takes a plain copy for the loss itself, which then loses its gradient.
        return (
            torch.stack([metric, -metric]).detach()[0]
            if self._is_traced
            else metric.detach().clone()
        )

    def _refuse_changed_memory(self) -> None:
        for now, before in self._memories:
            changed = [key for key in now if key not in before or now[key] is not before[key]]
            if changed:
                methods = ", ".join(
                    type(m).__name__ for m in (*self._state.noises, self._state.objective)
                )
                refuse_recording(
                    f"A method ({methods}) stores {changed[0]!r} in Python at each step, which a "
                    "replay would leave out. Use torch.compile without CUDA graphs."
                )

    @inlined_or_eager
    def roll_back(self, error: BaseException) -> None:
        """Undo all that the step has done, without the checks of a finished pass."""
        if self._patch is not None:
            self._state.switch.pop(self._patch)
        self._contexts.__exit__(type(error), error, error.__traceback__)
        for buffer, value in self._statistics or ():
            buffer.data.copy_(value)
        for memory, before in self._memories:
            memory.clear()
            memory.update(before)

    def _share_backbone(self, patch: Patch, step: Pass) -> None:
        name, view = type(self._state.objective).__name__, self._placement.view
        if not self._in_model_call:
            raise TorchdropError(
                f"{name} cannot share a backbone across handle.loss's passes. Call the model with "
                "labels and loss_fn=, or use MoReDrop."
            )
        placement = self._placement
        # A graph relies on what an eager step found, since its tensors have no history to check.
        is_trusted = self._is_traced or (
            self._is_compiled and placement.can_replay_backbone is not None
        )
        if not step.noisy and placement.sites and view.shortcuts is not False:
            if placement.can_replay_backbone or not is_trusted:
                unproved = None if is_trusted else view.unproved
                self._recording = BackboneRecording(placement.sites[0].part, unproved)
                self._recording.record(patch)
            return
        if self._recording is None:
            return
        is_quiet = self._recording.replay(patch)
        if not is_trusted:
            placement.can_replay_backbone = self._recording.is_replayed
        if not is_quiet:
            self._state.loop_checks.warn_once(
                f"{name} must run the backbone twice, because {view.name} changes a module's "
                "output in place. The result is the same. To halve the cost, write `h = h + x` in "
                "place of `h += x`."
            )
