"""Running the backbone once for two passes that differ only at the last linear layer."""

from __future__ import annotations

import copy
from collections import defaultdict, deque
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchdrop.engine.anatomy.parts import Part
from torchdrop.engine.autograd import uncompiled
from torchdrop.engine.stage import Stage
from torchdrop.engine.trees import main_input, tensors_in, with_input


def _callable(part: Part) -> Iterator[Part]:
    if isinstance(part.module, nn.ModuleList | nn.ModuleDict):
        for child in part.children:
            yield from _callable(child)
    else:
        yield part


class Recording:
    """The dense pass's module calls up to the head, for the sub-model's pass to reuse.

    The model's own code then runs again around them, so its loss needs no imitation.
    """

    def __init__(self, head: Part) -> None:
        self.head = head
        line = {head, *head.ancestors()}
        siblings = [c for above in head.ancestors() for c in above.children if c not in line]
        self._modules = [part.module for sibling in siblings for part in _callable(sibling)]
        self._outputs: dict[nn.Module, deque[Any]] = defaultdict(deque)
        self._versions: list[tuple[Tensor, int]] = []
        self._features: Tensor | None = None
        self._overwritten = False
        self._depth = 0

    def record(self, stage: Stage) -> None:
        for module in self._modules:
            stage.wrap(module, partial(self._record, module), replay=False)
        stage.wrap(self.head.module, self._record_features, replay=False)

    def replay(self, stage: Stage) -> bool:
        """False if the model wrote into a recorded tensor, and would do so a second time."""
        self._check()
        if self._overwritten:
            return False
        for module in self._modules:
            stage.wrap(module, partial(self._replay, module), replay=False)
        stage.wrap(self.head.module, self._replay_features, replay=False)
        return True

    @uncompiled
    def _check(self) -> None:
        self._overwritten |= any(tensor._version != version for tensor, version in self._versions)

    @uncompiled
    def _keep(self, module: nn.Module, output: Any) -> None:
        self._outputs[module].append(
            copy.copy(output) if isinstance(output, dict | list) else output
        )
        # A recorded module may write in place, as a ReLU does: it will not run again.
        tensors = [tensor for tensor, _ in self._versions] + list(tensors_in(output))
        self._versions = [(t, t._version) for t in tensors if not t.is_inference()]

    def _record(self, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._features is not None or self._depth:
            return forward(*args, **kwargs)
        self._check()
        self._depth += 1
        output = forward(*args, **kwargs)
        self._depth -= 1
        self._keep(module, output)
        return output

    def _record_features(self, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._features is None and not self._depth and (found := main_input(args, kwargs)):
            self._features = found[1]
        return forward(*args, **kwargs)

    @uncompiled
    def _replay(self, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self._outputs[module]:
            return forward(*args, **kwargs)
        output = self._outputs[module].popleft()
        # A re-entrant checkpoint would take over the tensor that it is handed.
        detach = isinstance(output, Tensor) and not torch.is_grad_enabled()
        return output.detach() if detach else output

    def _replay_features(self, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._features is not None and (found := main_input(args, kwargs)):
            args, kwargs = with_input(args, kwargs, found[0], self._features)
            self._features = None
        return forward(*args, **kwargs)
