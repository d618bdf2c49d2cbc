"""The handle: a user's view of, and control over, the methods on one model."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from typing import Any, Self, TypeVar

from torch import Tensor, nn

from torchdrop.engine import autograd, randomness
from torchdrop.engine.autograd import uncompiled
from torchdrop.engine.hooks import Hooks
from torchdrop.engine.labels import LossFn
from torchdrop.engine.layout import Layout
from torchdrop.engine.method.noise import Noise
from torchdrop.engine.method.objective import Run
from torchdrop.engine.method.rates import check_number
from torchdrop.engine.method.result import Result
from torchdrop.engine.method.sites import SiteInfo
from torchdrop.engine.state import State
from torchdrop.engine.step import Step
from torchdrop.errors import TorchdropError

_Loss = TypeVar("_Loss", Tensor, Result)
_FORMAT = 1
_LIVE: weakref.WeakSet[Handle] = weakref.WeakSet()


def handles_in(model: nn.Module) -> list[Handle]:
    """The handles of the model and of the modules inside it."""
    owners = (
        getattr(hook, "__self__", None)
        for module in model.modules()
        for hook in module._forward_pre_hooks.values()
    )
    return [owner for owner in owners if isinstance(owner, Handle)]


def handles_around(model: nn.Module) -> list[Handle]:
    """The handles of the models that this one is a part of."""
    return [h for h in _LIVE if any(module is model for module in h._state.model.modules())]


def _as_result(value: object) -> Result:
    if not isinstance(value, Tensor | Result):
        raise TorchdropError(
            f"The function given to handle.loss returned {type(value).__name__}, but must return "
            "a loss tensor or a td.Result."
        )
    return value if isinstance(value, Result) else Result(value)


class Handle:
    """Made by ``td.apply``. As a context manager, it removes the methods on exit."""

    def __init__(self, layout: Layout, noises: Sequence[Noise], loss_fn: LossFn | None) -> None:
        self._state = State(layout, noises, loss_fn)
        self._hooks = Hooks(self._state)
        model = self._state.model
        self._registered = [
            model.register_forward_pre_hook(self._before, with_kwargs=True),
            model.register_forward_hook(
                self._hooks.after, with_kwargs=True, prepend=True, always_call=True
            ),
        ]
        _LIVE.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._registered:
            _LIVE.add(self)

    def _before(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        # A method of the handle, so that a model's hooks lead to it, in a copy too.
        return self._hooks.before(module, args, kwargs)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def __repr__(self) -> str:
        methods = ", ".join(map(repr, [*self._state.noises, self._state.objective]))
        return f"<torchdrop handle on {type(self._state.model).__name__}: {methods}>"

    @property
    def metrics(self) -> dict[str, float]:
        """The last step's ``loss`` and, where they exist, its parts. All are on mean scale."""
        return {name: float(value) for name, value in self._state.metrics.items()}

    @property
    def sites(self) -> list[SiteInfo]:
        """Every place where an applied method drops, at the current progress."""
        sites = self._state.layout.effective_sites if self._registered else []
        return [SiteInfo(s.method, s.kind, s.path, s.rate(self.progress)) for s in sites]

    @property
    def progress(self) -> float:
        """Where training stands, from 0 to 1, for schedules."""
        return self._state.progress

    @progress.setter
    def progress(self, value: float) -> None:
        check_number("handle", "progress", value, 0, 1)
        self._state.progress, self._state.progress_was_set = float(value), True

    def dense(self) -> AbstractContextManager[None]:
        """Within this context, all noise is off, the model's own too, and a call is one pass."""
        return self._forced(noisy=False)

    def noisy(self) -> AbstractContextManager[None]:
        """Within this context, the noise is on, in eval mode too, and a call is one pass."""
        return self._forced(noisy=True)

    @contextmanager
    def _forced(self, *, noisy: bool) -> Iterator[None]:
        state = self._ready()
        model = state.model
        stage = state.layout.stage(Run(noisy, moves_statistics=True), state.progress, forced=True)
        with ExitStack() as stack:
            if noisy:
                stack.enter_context(randomness.seeded(model, None))
            stack.enter_context(state.switch.showing(stage))
            was_training = model.training
            try:
                yield
            finally:
                is_training = model.training
                stack.close()
                if is_training != was_training:
                    model.train(is_training)  # the user's model.eval() outlasts the context

    def loss(self, function: Callable[[], _Loss]) -> _Loss:
        """Run ``function`` once for each pass of the objective, and combine what it returns.

        >>> loss = handle.loss(lambda: my_loss(model, batch))

        It returns a loss on mean scale, or a ``td.Result`` for objectives that compare outputs.
        Draw the loss's own randomness outside it. In eval mode it just runs once.
        """
        step = self._start_step(function)
        if step is None:
            return self._run_once(function)
        while step.run is not None:
            self._begin(step)
            try:
                value = function()
                self._end(step, value)
            except BaseException:
                step.abandon()
                raise
        return self._finish(step)

    @uncompiled
    def _start_step(self, function: object) -> Step | None:
        state = self._ready()
        if not callable(function):
            raise TorchdropError(
                "handle.loss takes a function, which it runs once for each pass, but got "
                f"{type(function).__name__}. Write handle.loss(lambda: my_loss(model, batch))."
            )
        if state.objective._head_only:
            raise TorchdropError(
                f"{type(state.objective).__name__} cannot share a backbone across handle.loss's "
                "passes. Call the model with labels and loss_fn=, or use MoReDrop."
            )
        return Step(state) if state.model.training and not state.switch.open else None

    def _run_once(self, function: Callable[[], _Loss]) -> _Loss:
        state, since = self._state, autograd.graph_position()
        value = function()
        if state.switch.open:
            state.switch.replay_in_backward(state.switch.open[-1], value, since)
        else:
            state.expect_no_training(value, since)
        return value

    @uncompiled
    def _begin(self, step: Step) -> None:
        step.begin()

    @uncompiled
    def _end(self, step: Step, value: object) -> None:
        step.end(value, _as_result(value))
        ddp, self._hooks.ddp = self._hooks.ddp, None
        if ddp is not None and step.run is not None:
            # Or DDP's next forward would overwrite buffers that this pass's graph has saved.
            ddp.require_forward_param_sync = False

    @uncompiled
    def _finish(self, step: Step) -> Any:
        loss = step.finish()
        assert loss is not None
        return replace(step.output, loss=loss) if isinstance(step.output, Result) else loss

    def state_dict(self) -> dict[str, Any]:
        """What an exact resume needs, beside torch's generators. It can be saved as JSON."""
        state = self._state
        memory = {k: float(v) if isinstance(v, Tensor) else v for k, v in state.memory.items()}
        return {
            "format": _FORMAT,
            "progress": state.progress,
            "memory": memory,
            "head": state.head_path,
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        if not isinstance(saved, Mapping) or saved.get("format") != _FORMAT:
            raise TorchdropError(
                "This is not the state of a handle, or a newer torchdrop saved it. Pass what "
                "handle.state_dict() returned, or upgrade torchdrop."
            )
        self.progress = saved["progress"]
        self._state.memory = dict(saved["memory"])
        self._state.move_head(saved["head"])

    def remove(self) -> None:
        """Restore the model exactly. Removing twice is harmless."""
        self._hooks.recover()
        if self._state.switch.open:
            raise TorchdropError("handle.remove() cannot run inside a pass. Leave the pass first.")
        self._state.cut_wires()
        while self._registered:
            self._registered.pop().remove()
        _LIVE.discard(self)

    def _ready(self) -> State:
        if not self._registered:
            raise TorchdropError("This handle was removed from its model. Call td.apply again.")
        self._hooks.recover()
        return self._state
