"""Computes the backbone once for passes that differ only from one module on."""

from __future__ import annotations

import copy
from dataclasses import is_dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchdrop.engine.anatomy.parts import Part
from torchdrop.engine.patching.patch import Patch
from torchdrop.engine.patching.snapshot import Snapshot
from torchdrop.engine.tensors import main_input, tensors_in, with_input
from torchdrop.engine.torch_internals import uncompiled, version_of


def _shallow_copy(output: Any) -> Any:
    # The compiler's copy.copy loses the items of a transformers output.
    if isinstance(output, dict) and is_dataclass(output) and torch.compiler.is_compiling():
        return type(output)(**output)
    return copy.copy(output) if isinstance(output, (dict, list)) else output


class BackboneRecording:
    """One pass's module calls up to the module ``head``, for a later pass to reuse.

    The model's own code then runs again around them, so its loss need not be imitated. That code
    may read what the calls have left behind, such as a penalty in a list. So they are not reused
    if they stored any tensor.

    Args:
        unproved: The modules that might store one. None if an earlier step has made all checks.
    """

    def __init__(self, head: Part, unproved: list[nn.Module] | None) -> None:
        self.head, self._unproved = head, unproved
        self._state: Snapshot | None = None
        self._has_side_outputs = self.is_replayed = False
        line = {head, *head.ancestors()}
        siblings = [c for above in head.ancestors() for c in above.children if c not in line]
        self._modules = [part.module for sibling in siblings for part in sibling.called_parts()]
        self._outputs: dict[nn.Module, list[Any]] = {module: [] for module in self._modules}
        self._versions: list[tuple[Tensor, int]] = []
        self._features: Tensor | None = None
        self._overwritten = False
        self._depth = 0

    def record(self, patch: Patch) -> None:
        for module in self._modules:
            patch.wrap(module, partial(self._record, module), in_backward=False)
        patch.wrap(self.head.module, self._record_features, in_backward=False)

    def replay(self, patch: Patch) -> bool:
        """Reuse the calls, if that is exact. False if the model wrote into a recorded tensor."""
        if self._unproved is not None:
            self._check()
        if self._overwritten or self._has_side_outputs:
            return self._has_side_outputs
        for module in self._modules:
            patch.wrap(module, partial(self._replay, module), in_backward=False)
        patch.wrap(self.head.module, self._replay_features, in_backward=False)
        self.is_replayed = True
        return True

    def replayed(self) -> list[nn.Module]:
        """The modules that will not run again, and so keep the state that they have left."""
        return [module for module, found in self._outputs.items() if found and self.is_replayed]

    @uncompiled
    def _check(self) -> None:
        self._overwritten |= any(
            version_of(tensor) != version for tensor, version in self._versions
        )

    @uncompiled
    def _watch(self, arguments: Any) -> None:
        self._check()
        if self._unproved:
            self._state = self._state or Snapshot(self._unproved)
            self._state.add(arguments)

    @uncompiled
    def _note_versions(self, output: Any) -> None:
        # A recorded module may write in place, as a ReLU does: it will not run again.
        tensors = [tensor for tensor, _ in self._versions] + tensors_in(output)
        self._versions = [(t, version_of(t)) for t in tensors if not t.is_inference()]

    def _record(self, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._features is not None or self._depth:
            return forward(*args, **kwargs)
        if self._unproved is not None:
            self._watch((*args, *kwargs.values()))
        self._depth += 1
        output = forward(*args, **kwargs)
        self._depth -= 1
        self._outputs[module].append(_shallow_copy(output))
        if self._unproved is not None:
            self._note_versions(output)
        return output

    def _record_features(self, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._features is None and not self._depth and (found := main_input(args, kwargs)):
            self._features = found[1]
            if self._state is not None:
                self._look_for_side_outputs(self._state)
        return forward(*args, **kwargs)

    @uncompiled
    def _look_for_side_outputs(self, state: Snapshot) -> None:
        self._has_side_outputs = state.holds_new_tensors()

    def _replay(self, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self._outputs[module]:
            return forward(*args, **kwargs)
        output = self._outputs[module].pop(0)
        # A re-entrant checkpoint would take over the tensor that it is handed.
        detach = isinstance(output, Tensor) and not torch.is_grad_enabled()
        return output.detach() if detach else output

    def _replay_features(self, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._features is not None and (found := main_input(args, kwargs)):
            args, kwargs = with_input(args, kwargs, found[0], self._features)
            self._features = None
        return forward(*args, **kwargs)
