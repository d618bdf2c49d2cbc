"""The callback for transformers' Trainer and its subclasses."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable
from typing import Any

import transformers
from transformers.trainer_callback import CallbackHandler, ExportableState

from torchdrop.applying import handle_of
from torchdrop.callbacks.shared import load_own_state, named_metrics, states_of_all_ranks
from torchdrop.engine.handle import Handle
from torchdrop.engine.patching.randomness import world_size


def _calling_handler() -> CallbackHandler | None:
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((owner for owner in owners if isinstance(owner, CallbackHandler)), None)


class _BeforeCheckpoint(transformers.TrainerCallback):
    """Runs last among the callbacks, when it is known whether a checkpoint may follow."""

    def __init__(self, prepare: Callable[[], None]) -> None:
        self._prepare = prepare

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # After a log or an evaluation, a callback may still ask for one.
        if control.should_save or control.should_evaluate or control.should_log:
            self._prepare()

    on_epoch_end = on_step_end


class TrainerCallback(transformers.TrainerCallback, ExportableState):
    """Advances schedules, logs ``torchdrop/<metric>``, and saves the handle in checkpoints.

    >>> Trainer(model, args, train_dataset=data, callbacks=[TrainerCallback()]).train()
    """

    def __init__(self) -> None:
        self._handle: Handle | None = None
        self._gathered: list[dict[str, Any]] | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._handle = handle_of(kwargs["model"])
        saved = state.stateful_callbacks.setdefault(type(self).__name__, {})
        if state.global_step > 0 and saved.get("handles"):
            load_own_state(self._handle, saved["handles"])
        self._advance(state)
        # Trainer calls its reporters before a user's callbacks, too early to see what on_log
        # adds, and gives a callback no other way to the list.
        if (handler := _calling_handler()) is not None:
            flow, *others = [
                callback
                for callback in handler.callbacks
                if callback is not self and not isinstance(callback, _BeforeCheckpoint)
            ]
            last = [_BeforeCheckpoint(self._gather)] if world_size() > 1 else []
            handler.callbacks = [flow, self, *others, *last]

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._advance(state)
        self._gathered = None

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        logs = kwargs.get("logs") or {}
        if self._handle is not None and "loss" in logs:
            metrics = named_metrics(self._handle)
            logs.update(metrics)
            state.log_history[-1].update(metrics)

    def state(self) -> dict[str, Any]:
        own = [] if self._handle is None else [self._handle.state_dict()]
        return {"args": {}, "attributes": {}, "handles": self._gathered or own}

    def _advance(self, state: Any) -> None:
        if self._handle is not None:
            self._handle.progress = min(state.global_step / max(state.max_steps, 1), 1.0)

    def _gather(self) -> None:
        """Only the main process calls ``state``, so the others hand theirs over first."""
        state = None if self._handle is None else self._handle._state
        remembers = state is not None and state.has_saved_memory()
        self._gathered = states_of_all_ranks(self._handle) if self._handle and remembers else None
