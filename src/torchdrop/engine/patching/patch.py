"""Temporary changes to a model for one forward pass: recording, making and undoing them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Set
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchdrop.engine import torch_internals
from torchdrop.engine.anatomy.code import code_of
from torchdrop.engine.anatomy.origin import is_own_code
from torchdrop.engine.anatomy.own_noise import Meaning, RateAttribute
from torchdrop.engine.patching import randomness
from torchdrop.engine.patching.intercept import Interception, Mode, OwnDropout
from torchdrop.engine.patching.snapshot import Snapshot
from torchdrop.engine.recording import is_recorded

Inputs = dict[str, Any]
CHECKPOINT = "_gradient_checkpointing_func"
"""The attribute that transformers gives a layer when checkpointing is turned on."""
_Entry = tuple[dict[str, Any], str, Any]
_ABSENT = object()
_ACTIVE: set[PatchSwitch] = set()
"""The switches that have a patch active."""


class Changes:
    """Assignments to dicts, such as a module's ``__dict__``, with the values that they replaced."""

    def __init__(self) -> None:
        self._before: list[_Entry] = []

    def set(self, store: dict[str, Any], key: str, value: Any) -> None:
        self._before.append((store, key, store.get(key, _ABSENT)))
        store[key] = value

    def set_all(self, entries: list[_Entry]) -> None:
        note = self._before.append
        for store, key, value in entries:
            note((store, key, store.get(key, _ABSENT)))
            store[key] = value

    def freeze_statistics(self, norms: Iterable[nn.Module]) -> None:
        """Make norms update copies of their running statistics.

        Turning ``track_running_stats`` off would change what a checkpoint saves, and
        InstanceNorm would update them all the same.
        """
        for buffers, name, buffer in running_statistics(norms):
            self.set(buffers, name, buffer.clone())

    @torch_internals.inlined_or_eager
    def undo(self) -> None:
        """Put every value back. If this is interrupted, calling it again finishes the job."""
        for store, key, value in reversed(self._before):
            if value is _ABSENT:
                store.pop(key, None)
            else:
                store[key] = value
        self._before.clear()


def running_statistics(norms: Iterable[nn.Module]) -> list[tuple[dict[str, Any], str, Tensor]]:
    """The buffers that these norms will update: each one's dict, name and value."""
    return [
        (buffers, name, buffer)
        for buffers in [torch_internals.buffers_of(norm) for norm in norms if norm.training]
        for name, buffer in buffers.items()
        if buffer is not None and not isinstance(buffer, nn.UninitializedBuffer)
    ]


@contextmanager
def without_graph() -> Iterator[None]:
    """``torch.no_grad``, made safe for a later pass with gradients in the same autocast region."""
    try:
        with torch.no_grad():
            yield
    finally:
        # Autocast would reuse the weights that it cast here, and they have no gradient.
        torch.clear_autocast_cache()


def _around(wrapper: Callable[..., Any], inner: Callable[..., Any]) -> Callable[..., Any]:
    # A closure, since torch.compile compiles anew for each partial that stands in for a forward.
    def outer(*args: Any, **kwargs: Any) -> Any:
        return wrapper(inner, *args, **kwargs)

    outer.__wrapped__ = inner  # type: ignore[attr-defined]  # some models read the signature
    return outer


@dataclass(eq=False)
class _Wrapper:
    module: nn.Module
    method: str
    function: Callable[..., Any]
    in_backward: bool = True
    inner: Callable[..., Any] | None = None
    outer: Callable[..., Any] | None = None
    """What was last put around ``inner``, to be used again."""


class _Kept(NamedTuple):
    rates: list[_Entry]
    wrappers: list[list[_Wrapper]]
    input_rewrites: list[Callable[[Inputs], Inputs]]


@torch_internals.fixed_when_compiled
def _calls_of(module: nn.Module) -> tuple[tuple[str, ...], bool]:
    """The methods in which a module calls a dropout, and whether it calls fused attention."""
    code = code_of(module)
    return code.dropping_methods, "scaled_dot_product_attention" in code.names


class Patch:
    """Temporary changes to a model for one forward pass: attributes to set, methods to wrap.

    Sites only record changes here. The engine makes them for the pass, undoes them after it, and
    makes them again if a checkpoint recomputes the pass in backward.

    Attributes:
        inputs: The arguments of the model's latest call in this pass, by name.
        notes: A place for sites to leave values for each other, until the pass ends.
        is_recorded: Whether the whole pass is being compiled, captured or traced.
        is_on_cpu: Whether the pass runs eagerly on a CPU, where the host has no device to feed.
        has_fixed_path: Whether the model is of tested classes, and earlier passes have shown
            which of their dropouts run where.
        can_be_kept: A site clears it if the next pass would need other changes.
    """

    def __init__(
        self,
        modes: defaultdict[nn.Module, Mode],
        methods: dict[MethodType, MethodType],
        norms: list[nn.Module],
        *,
        own_noise: bool,
        replaces_kernels: bool,
        updates_statistics: bool,
        is_forced: bool,
        is_on_cpu: bool = True,
        has_fixed_path: bool = False,
    ) -> None:
        self.is_recorded, self.is_on_cpu = is_recorded(), is_on_cpu
        self.has_fixed_path = has_fixed_path
        self.can_be_kept = has_fixed_path and not self.is_recorded
        self.inputs: Inputs = {}
        self.notes: dict[str, Any] = {}
        self.own_dropout = OwnDropout(own_noise, replaces_kernels)
        self.input_rewrites: list[Callable[[Inputs], Inputs]] = []
        self.interceptions: dict[nn.Module, Interception] = {}
        self.rates: dict[RateAttribute, float] = {}
        self.is_forced, self.is_suspended = is_forced, False
        self._modes, self._methods = modes, methods
        self._norms = norms
        self._updates_statistics = updates_statistics
        self._values: list[_Entry] = []
        self._wrappers: list[list[_Wrapper]] = [[], [], []]
        """Innermost first: those of the model's own dropout, the sites', and the outermost."""
        self._owners: list[object] = []
        self._kept: _Kept | None = None
        self._made, self._suspensions = Changes(), 0

    def set(self, owner: object, name: str, value: Any) -> None:
        """Give a plain attribute of a module, or of its config, another value."""
        self._values.append((vars(owner), name, value))
        self._owners.append(owner)

    def set_item(self, store: dict[str, Any], name: str, value: Any) -> None:
        self._values.append((store, name, value))

    def set_rate(self, attribute: RateAttribute, rate: float) -> None:
        """Make one of the model's own noises drop at this rate, however the model stores it."""
        self.rates[attribute] = rate
        self._owners.append(attribute.owner)

    def wrap(
        self,
        module: nn.Module,
        wrapper: Callable[..., Any],
        *,
        method: str = "forward",
        in_backward: bool = True,
        outermost: bool = False,
    ) -> None:
        """Run ``wrapper(forward, *args, **kwargs)`` in place of the module's ``forward``.

        Args:
            method: Another method of the module to wrap.
            in_backward: Whether a checkpoint's recomputation runs the wrapper too.
            outermost: Go around the module's other wrappers, even those recorded later.
        """
        self._wrappers[2 if outermost else 1].append(_Wrapper(module, method, wrapper, in_backward))

    def run_own_dropout(self, module: nn.Module) -> None:
        """Run an ``nn.Dropout`` through ``own_dropout``, inside any site's wrapper."""
        run = partial(self.own_dropout.run_module, module)
        self._wrappers[0].append(_Wrapper(module, "forward", run))

    def changed_modules(self) -> Set[int]:
        """The ids of the modules for which a change is recorded."""
        wrapped = (wrapper.module for level in self._wrappers for wrapper in level)
        return set(map(id, (*self._owners, *wrapped)))

    def intercept(
        self, module: nn.Module, *, attention: bool = False, methods: tuple[str, ...] = ()
    ) -> Interception:
        """Return the object that changes this module's calls to torch's functions.

        Args:
            attention: Intercept softmax, ``F.linear`` and fused attention, beside dropout.
            methods: Methods to intercept in, beside ``forward`` and those seen to call dropout.
        """
        dropping_methods, calls_attention = _calls_of(module)
        found = self.interceptions.get(module)
        if found is None:
            found = Interception(self.own_dropout, module, self._modes[module])
            self.interceptions[module] = found
            self.set(found.mode, "interception", found)
            # transformers checkpoints a layer inside its forward, so inside the wrapper above.
            if CHECKPOINT in vars(module):
                self._wrappers[0].append(_Wrapper(module, CHECKPOINT, found.run_checkpoint))
        for name in ("forward", *dropping_methods, *methods):
            if name not in found.methods:
                found.methods.append(name)
                self._wrappers[0].append(_Wrapper(module, name, found.run))
        found.attends |= attention or calls_attention
        return found

    def dropout(self, x: Tensor, p: float) -> Tensor:
        """Dropout that counts as the model's own, so that a ``DropoutSite`` can replace it."""
        return self.own_dropout.apply(x, p)

    @contextmanager
    def dry_run(self, module: nn.Module, *, isolated: bool = False) -> Iterator[None]:
        """Run a module without a trace: no gradients, changed state or used random numbers.

        Args:
            isolated: Also keep the run from the hooks within the module, and from all its buffers.
                For an input or settings that are not real.
        """
        frozen, latest = Changes(), self.own_dropout.latest
        restore = self.saving(inner for inner in module.modules() if isolated or is_own_code(inner))
        try:
            frozen.freeze_statistics(self._norms)
            for inner in module.modules() if isolated else ():
                vars(inner).update({name: {} for name in torch_internals.HOOKS})
                for name, buffer in inner.named_buffers(recurse=False):
                    if not nn.parameter.is_lazy(buffer):
                        frozen.set(torch_internals.buffers_of(inner), name, buffer.clone())
            with without_graph(), randomness.forked(module):
                yield
        finally:
            frozen.undo()
            self.own_dropout.latest = latest
            restore()

    def saving(self, modules: Iterable[nn.Module]) -> Callable[[], None]:
        """Return a function that puts the Python state of these modules back as it is now."""
        state, suspensions = Snapshot(modules), self._suspensions

        def restore() -> None:
            state.restore()
            if suspensions != self._suspensions:  # the snapshot holds changes that were replaced
                with self.suspended():
                    pass

        return restore

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Within the pass, have the model as its user built it."""
        self._made.undo()
        self.is_suspended, self._suspensions = True, self._suspensions + 1
        try:
            yield
        finally:
            self.is_suspended = False
            self.make(self._made, in_backward=False)

    def make(self, changes: Changes, in_backward: bool) -> None:
        """Make the recorded changes, for the pass itself or for its recomputation."""
        self._made = changes
        changes.set_all(self._values)
        changes.set_all(self._rate_entries() if self._kept is None else self._kept.rates)
        for level in self._wrappers:
            for one in level:
                if one.in_backward or not in_backward:
                    inner = getattr(one.module, one.method)
                    if one.inner is None or one.inner != inner:
                        # torch 2.8 compiles anew for each bound method, even for an equal one.
                        if type(inner) is MethodType and not self.is_recorded:
                            inner = self._methods.setdefault(inner, inner)
                        one.inner, one.outer = inner, _around(one.function, inner)
                    changes.set(one.module.__dict__, one.method, one.outer)
        if self._norms and (in_backward or not self._updates_statistics):
            changes.freeze_statistics(self._norms)

    def _rate_entries(self) -> list[_Entry]:
        entries: list[_Entry] = []
        for own, rate in self.rates.items():
            if own.meaning is not Meaning.UNKNOWN:
                entries.append((vars(own.owner), own.name, own.meaning.stored(rate, own.value)))
            elif not rate:
                entries.append((vars(own.part.module), "training", False))
        return entries

    def keep(self) -> None:
        """Serve later passes too. Wrappers and rewrites that come later last one pass."""
        levels = [list(level) for level in self._wrappers]
        self._kept = _Kept(self._rate_entries(), levels, list(self.input_rewrites))

    def release(self) -> None:
        """Free what only the forward pass needs, since the autograd graph keeps the patch alive."""
        dropout = self.own_dropout
        dropout.latest = dropout.replaced_shape = dropout.observer = None
        self.notes.clear()
        # A recomputed site may read flags, ids and masks, but not images or activations.
        self.inputs = {
            name: value
            for name, value in self.inputs.items()
            if isinstance(value, int)
            or (isinstance(value, Tensor) and not value.is_floating_point())
        }
        if self._kept is None:
            self._wrappers = [[one for one in level if one.in_backward] for level in self._wrappers]
        else:
            self._wrappers = [list(level) for level in self._kept.wrappers]
            self.input_rewrites = list(self._kept.input_rewrites)


@torch_internals.uncompiled
def is_in_a_pass(module: nn.Module) -> bool:
    """Whether any model that holds this module has a patch active."""
    return any(module in switch._model.modules() for switch in list(_ACTIVE))


class PatchSwitch:
    """Keeps at most one patch active. With none, the model is exactly as its user built it."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.open: list[Patch] = []
        """The patches of the passes that have begun and not ended, innermost last."""
        self.active: Patch | None = None
        self.for_model_call: Patch | None = None
        """The patch that a call of the model belongs to now. With None, a call is a new step."""
        self._changes = Changes()

    def push(self, patch: Patch) -> None:
        self.open.append(patch)
        self.restore()

    def pop(self, patch: Patch) -> None:
        """End a pass. It is safe to call again, and after a ``push`` that was interrupted."""
        if patch in self.open:
            self.open.remove(patch)
        self.restore()
        patch.release()

    def restore(self) -> None:
        """Activate the innermost open patch, or none."""
        self._changes.undo()
        self.active = self.for_model_call = self.open[-1] if self.open else None
        if not torch.compiler.is_compiling():  # a graph would depend on every other model
            (_ACTIVE.discard if self.active is None else _ACTIVE.add)(self)
        if self.active is not None:
            self.active.make(self._changes, in_backward=False)

    def _end_sharers(self) -> None:
        """Undo the backward patch of any other model that shares a part, such as an encoder."""
        for other in list(_ACTIVE - {self}):
            if not other.open and not other._parts().isdisjoint(self._parts()):
                other.restore()

    def _parts(self) -> set[nn.Module]:
        """The modules, less those such as one ``nn.ReLU`` that unrelated models may both use."""
        return {
            module
            for module in self._model.modules()
            if torch_internals.parameters_of(module) or isinstance(module, nn.Dropout)
        }

    def repeat_in_backward(
        self, patch: Patch, outputs: list[Tensor], since: int, *, encloses_call: bool
    ) -> None:
        """Activate a patch again when backward reaches its outputs, for checkpoints to recompute.

        Autograd runs newer nodes first, so it finishes one pass before it enters the one before.

        Args:
            encloses_call: Whether the pass was open around the model's call, as in
                ``handle.loss``. A checkpoint around the model then recomputes this pass. Otherwise
                it recomputes the whole step.
        """

        inputs = patch.inputs  # a later pass may use the same patch

        def activate() -> None:
            patch.inputs = inputs
            if self.active is patch and not self.open:
                return
            torch_internals.after_backward(self.restore)
            self._changes.undo()
            self._end_sharers()
            _ACTIVE.add(self)
            self.active = patch
            innermost = self.open[-1] if self.open else None
            self.for_model_call = patch if encloses_call else innermost
            patch.make(self._changes, in_backward=True)

        torch_internals.on_backward(outputs, activate, since)
