"""The handle: a user's view of, and control over, the methods on one model."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn

from torchdrop.engine import memory
from torchdrop.engine.call import ModelCall
from torchdrop.engine.loss.labels import LossFn
from torchdrop.engine.method import validate
from torchdrop.engine.method.objective import NoNoise, Pass
from torchdrop.engine.method.result import Result
from torchdrop.engine.patching import randomness
from torchdrop.engine.patching.patch import Patch
from torchdrop.engine.placement import Placement
from torchdrop.engine.state import State
from torchdrop.engine.step import run_step
from torchdrop.engine.torch_internals import graph_position, pre_hooks_of, uncompiled_frame
from torchdrop.errors import TorchdropError, warn

_Loss = TypeVar("_Loss", Tensor, Result)
_FORMAT = 1
_LIVE: weakref.WeakSet[Handle] = weakref.WeakSet()


@dataclass(frozen=True)
class SiteInfo:
    """A place that drops, as ``handle.sites`` shows it."""

    method: str
    kind: str
    path: str
    rate: float


def handles_in(model: nn.Module) -> list[Handle]:
    """The handles of the model and of the modules inside it."""
    hooks = (hook for module in model.modules() for hook in pre_hooks_of(module).values())
    return [owner for hook in hooks if isinstance(owner := getattr(hook, "__self__", None), Handle)]


def handles_around(model: nn.Module) -> list[Handle]:
    """The handles of the models that this one is a part of."""
    return [h for h in _LIVE if any(module is model for module in h._state.model.modules())]


class Handle:
    """Controls the methods on one model. ``td.apply`` returns it.

    As a context manager, it removes the methods on exit.
    """

    def __init__(self, placement: Placement, loss_fn: LossFn | None) -> None:
        self._state = State(placement, loss_fn)
        self._call = ModelCall(self._state)
        self._call.install()
        model = self._state.model
        self._registered = [model.register_forward_pre_hook(self._before, with_kwargs=True)]
        _LIVE.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_hooks" in state:  # a pickle of format 1, in which hooks ran the passes
            del vars(self)["_hooks"]
            self._call = ModelCall(self._state)
            if self._registered:
                self._call.install()
        if self._registered:
            _LIVE.add(self)

    @uncompiled_frame
    def _before(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        # A method of the handle, so that a model's hooks lead to it. Pickles hold this name.
        return self._call.check_call(module, args, kwargs)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def __repr__(self) -> str:
        methods = ", ".join(map(repr, [*self._state.noises, self._state.objective]))
        return f"<torchdrop handle on {type(self._state.model).__name__}: {methods}>"

    def __str__(self) -> str:
        """The methods, and each kind of site with the rates that are in force."""
        rates: dict[tuple[str, str], list[float]] = {}
        for site in self.sites:
            rates.setdefault((site.method, site.kind), []).append(site.rate)
        lines = [repr(self) if self._registered else f"{self!r}, removed"]
        for (method, kind), found in rates.items():
            span = " to ".join(dict.fromkeys(f"{rate:.3g}" for rate in (min(found), max(found))))
            lines.append(f"  {method}: {len(found)} {kind} site(s) at {span}")
        if self._registered and not isinstance(self._state.objective, NoNoise):
            placement = self._state.placement()
            own = ", ".join(f"{rate:.3g}" for rate in placement.untouched_rates())
            lines += [f"  the model's own dropout: {own}"] if own else []
        return "\n".join([*lines, f"  progress {self.progress:.3g}, strength {self.strength:.3g}"])

    @property
    def metrics(self) -> dict[str, float]:
        """The last step's ``loss`` and, where they exist, its parts, as means over the batch."""
        return {name: float(value) for name, value in self._state.metrics.items()}

    @property
    def sites(self) -> list[SiteInfo]:
        """Every place where an applied method drops, with its rate at the current progress."""
        sites = self._state.placement().effective_sites if self._registered else []
        return [
            SiteInfo(s.noise_name.lower(), s.kind, s.path, s.rate(self.progress)) for s in sites
        ]

    @property
    def progress(self) -> float:
        """How far training has come, from 0 to 1. Schedules follow it."""
        return self._state.progress

    @progress.setter
    def progress(self, value: float) -> None:
        validate.number("handle", "progress", value, 0, 1)
        self._state.set_progress(float(value))
        self._state.loop_checks.progress_was_set = True

    @property
    def strength(self) -> float:
        """A factor on every rate that the applied methods set. It raises none above 0.9."""
        return self._state.strength

    @strength.setter
    def strength(self, value: float) -> None:
        validate.number("handle", "strength", value, 0)
        if value != 1 and not self._live_state().placement().sites:
            warn(
                "handle.strength does nothing here: it scales the rates that the applied methods "
                "set, and they set none. Give a rate, as in MoReDrop(p=0.1), or add a noise."
            )
        self._state.set_strength(float(value))

    def dense(self) -> AbstractContextManager[None]:
        """Return a context in which a call is one pass with no noise, not even the model's own."""
        return self._forced(noisy=False)

    def noisy(self) -> AbstractContextManager[None]:
        """Return a context in which the noise is on, in eval mode too, and a call is one pass."""
        return self._forced(noisy=True)

    @contextmanager
    def _forced(self, *, noisy: bool) -> Iterator[None]:
        state = self._live_state()
        model = state.model
        with state.lock.exclusive(set(threading.enumerate())), ExitStack() as stack:
            was_training = model.training
            step = state.objective.sub_model_pass() if noisy else Pass(noisy=False)
            patch = state.patch(step, updates_statistics=True, forced=True)
            if noisy and randomness.world_size() > 1:
                stack.enter_context(randomness.seeded(model, None))
            try:
                state.switch.push(patch)
                was_training = model.training
                yield
            finally:
                is_training = model.training
                with state.lock.exclusive():  # waits for a guest thread's call
                    state.switch.pop(patch)
                if is_training != was_training:
                    model.train(is_training)  # the user's model.eval() outlasts the context

    @uncompiled_frame
    def loss(self, function: Callable[[], _Loss]) -> _Loss:
        """Run a function once for each pass of the objective, and combine what it returns.

        >>> loss = handle.loss(lambda: my_loss(model, batch))

        In eval mode the function just runs once. Draw the loss's own randomness outside it.

        Args:
            function: Returns a mean loss, or a ``td.Result`` for objectives that compare outputs.

        Returns:
            The regularised loss, of the type that ``function`` returns.

        Raises:
            TorchdropError: If ``function`` returns anything else, or the handle was removed.
        """
        state = self._live_state()
        if not callable(function):
            raise TorchdropError(
                "handle.loss takes a function, which it runs once for each pass, but got "
                f"{type(function).__name__}. Write handle.loss(lambda: my_loss(model, batch))."
            )
        if not state.model.training or state.switch.open:
            since, value = graph_position(), function()
            self._call.after_single_pass(value, since)
            return value
        self._call.ddp = None
        is_traced = torch.compiler.is_dynamo_compiling()  # which changes no real module
        with nullcontext() if is_traced else state.lock.exclusive(strangers=set()):
            output, loss = run_step(state, partial(self._run_pass, function), in_model_call=False)
            state.after_step()
        assert loss is not None
        return replace(output, loss=loss) if isinstance(output, Result) else loss  # type: ignore[return-value]

    @uncompiled_frame
    def _run_pass(self, function: Callable[[], object], _: Patch) -> tuple[object, Result]:
        if self._call.ddp is not None:
            # Or DDP's forward would overwrite buffers that the last pass's graph has saved.
            self._call.ddp.require_forward_param_sync = False
        value = function()
        if not isinstance(value, Tensor | Result):
            raise TorchdropError(
                f"The function given to handle.loss returned {type(value).__name__}, but must "
                "return a loss tensor or a td.Result."
            )
        return value, value if isinstance(value, Result) else Result(value)

    def state_dict(self) -> dict[str, Any]:
        """Return what an exact resume needs, beside torch's generators. It can be saved as JSON."""
        state = self._state
        saved = {
            "format": _FORMAT,
            "progress": state.progress,
            "memory": memory.to_json(state.memory),
            "head": state.head_path,
            "strength": state.strength,
        }
        sites = {key: memory.to_json(kept) for key, kept in self._site_memory().items()}
        if any(sites.values()):
            saved["sites"] = {key: values for key, values in sites.items() if values}
        return saved

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Restore the progress, the strength and the methods' state from a ``state_dict``.

        Raises:
            TorchdropError: If ``saved`` is no such state, or comes from a newer torchdrop.
        """
        if not isinstance(saved, Mapping) or saved.get("format") != _FORMAT:
            raise TorchdropError(
                "This is not the state of a handle, or a newer torchdrop saved it. Pass what "
                "handle.state_dict() returned, or upgrade torchdrop."
            )
        self.progress = saved["progress"]
        self._state.set_strength(float(saved.get("strength", 1.0)))
        self._state.set_head(saved["head"])
        memory.restore(self._state.memory, saved["memory"])
        for key, kept in self._site_memory().items():
            memory.restore(kept, saved.get("sites", {}).get(key, {}))

    def _site_memory(self) -> dict[str, dict[str, Any]]:
        sites = self._state.placement().sites if self._registered else []
        return {f"{site.kind} at {site.path}": site.memory for site in sites}

    def remove(self) -> None:
        """Restore the model exactly. Removing twice is harmless.

        Raises:
            TorchdropError: Inside ``dense``, ``noisy`` or ``loss``.
        """
        if self._state.switch.open:
            raise TorchdropError("handle.remove() cannot run inside a pass. Leave the pass first.")
        self._state.switch.restore()
        self._state.remove_bypass_hooks()
        self._state.backward_order.release()
        self._call.uninstall()
        while self._registered:
            self._registered.pop().remove()
        _LIVE.discard(self)

    def _live_state(self) -> State:
        if not self._call.is_installed:
            raise TorchdropError("This handle was removed from its model. Call td.apply again.")
        return self._state
