"""One pass, as a list of assignments that can be made, undone and made again."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from torchdrop.engine import masks
from torchdrop.engine.anatomy.code import code_of
from torchdrop.engine.scope import Mode, Scope

Inputs = dict[str, Any]
_ABSENT = object()


def _is_light(value: Any) -> bool:
    """Flags, ids and masks, which a recomputed site may read. Not images or activations."""
    return not value.is_floating_point() if isinstance(value, Tensor) else isinstance(value, int)


def _around(wrapper: Callable[..., Any], inner: Callable[..., Any]) -> Callable[..., Any]:
    # A closure, since torch.compile compiles anew for each partial that stands in for a forward.
    def outer(*args: Any, **kwargs: Any) -> Any:
        return wrapper(inner, *args, **kwargs)

    outer.__wrapped__ = inner  # type: ignore[attr-defined]  # some models read the signature
    return outer


class Assignments:
    """Changes to dicts, such as a module's ``__dict__``, that can be undone exactly."""

    def __init__(self) -> None:
        self._before: list[tuple[dict[str, Any], str, Any]] = []

    def set(self, store: dict[str, Any], key: str, value: Any) -> None:
        self._before.append((store, key, store.get(key, _ABSENT)))
        store[key] = value

    def freeze_statistics(self, norms: Iterable[nn.Module]) -> None:
        """Let running statistics move on copies.

        Turning ``track_running_stats`` off would change what a checkpoint saves, and
        InstanceNorm would move them all the same.
        """
        for norm in norms:
            for name, buffer in list(norm._buffers.items()):
                if buffer is not None and norm.training:
                    self.set(norm._buffers, name, buffer.clone())

    def undo(self) -> None:
        while self._before:
            store, key, value = self._before.pop()
            if value is _ABSENT:
                store.pop(key, None)
            else:
                store[key] = value


class Stage:
    """How the model differs from its resting self during one pass."""

    def __init__(self, *, noisy: bool, on_cpu: bool, modes: defaultdict[nn.Module, Mode]) -> None:
        self._modes = modes
        self.noisy = noisy
        self.on_cpu = on_cpu
        self.norms: list[nn.Module] = []
        self.moves_statistics = True
        self.rewrites: list[Callable[[Inputs], Inputs]] = []
        """Each takes the model's arguments by name, and returns those that it replaces."""
        self.inputs: Inputs = {}
        """The arguments of the model's latest call in this pass."""
        self.scopes: dict[nn.Module, Scope] = {}
        self.of_root_call = False
        self.wrapped: set[nn.Module] = set()
        self.tracks_dropout = False
        self.last_dropout: tuple[Tensor, Tensor, float] | None = None
        """The input, output and rate of the model's latest own dropout, for a site to replace."""
        self.dropped_weights: torch.Size | None = None
        """The shape of attention weights that a site dropped, and the model must not."""
        self.notes: dict[str, Any] = {}
        """What one site leaves for the next, until the pass ends."""
        self._values: list[tuple[dict[str, Any], str, Any]] = []
        self._wrappers: list[tuple[nn.Module, str, Callable[..., Any], bool]] = []

    def assign(self, store: dict[str, Any], key: str, value: Any) -> None:
        self._values.append((store, key, value))

    def wrap(
        self,
        module: nn.Module,
        wrapper: Callable[..., Any],
        *,
        method: str = "forward",
        replay: bool = True,
    ) -> None:
        """Run ``wrapper(forward, *args, **kwargs)`` in place of the module's ``forward``.

        With ``replay=False``, a checkpoint's recomputation does without it.
        """
        self.wrapped.add(module)
        self._wrappers.append((module, method, wrapper, replay))

    def scope(self, module: nn.Module, *, attends: bool = False) -> Scope:
        """The scope that sees this module's calls to torch's functions."""
        code = code_of(module)
        if module not in self.scopes:
            scope = self.scopes[module] = Scope(self, module, self._modes[module])
            self.assign(vars(scope.mode), "scope", scope)
            for name in dict.fromkeys(("forward", *code.dropping_methods)):
                self._wrappers.append((module, name, scope.run, True))
            # transformers checkpoints a layer inside its forward, so inside the wrapper above.
            if "_gradient_checkpointing_func" in vars(module):
                name = "_gradient_checkpointing_func"
                self._wrappers.append((module, name, scope.run_checkpoint, True))
        scope = self.scopes[module]
        scope.attends |= attends or "scaled_dot_product_attention" in code.names
        return scope

    def own_dropout(self, x: Tensor, p: float, inplace: bool = False) -> Tensor:
        """Stands in for each element-wise dropout of the model itself."""
        if self.dropped_weights is not None:
            shape, self.dropped_weights = self.dropped_weights, None
            regrouped = x.shape[-1] == shape[-1] and x.numel() == shape.numel()
            if regrouped or x.shape[:-1] == shape[:-1]:
                return x
        source = x.clone() if inplace and p else x
        output = masks.dropout(source, p)
        if inplace and p:
            output = x.copy_(output)
        if self.tracks_dropout:
            self.last_dropout = (source, output, p) if p else None
        return output

    def enact(self, *, replay: bool) -> Assignments:
        """Make the assignments, for the pass itself or for its recomputation in backward."""
        made = Assignments()
        for store, key, value in self._values:
            made.set(store, key, value)
        for module, name, wrapper, in_replay in self._wrappers:
            if in_replay or not replay:
                made.set(vars(module), name, _around(wrapper, getattr(module, name)))
        if replay or not self.moves_statistics:
            made.freeze_statistics(self.norms)
        return made

    def release(self) -> None:
        """Let go of what only the forward pass needs. The graph keeps the stage alive."""
        self.last_dropout = self.dropped_weights = None
        self.notes.clear()
        self.inputs = {k: v for k, v in self.inputs.items() if _is_light(v)}
        self._wrappers = [entry for entry in self._wrappers if entry[3]]
