"""Runs a model for a diagnostic, and leaves it as it was."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from torchdrop.applying import apply, find_handle, unwrapped
from torchdrop.engine.handle import Handle
from torchdrop.engine.patching.patch import without_graph

# Held while a model may have a temporary handle, which another thread must not find.
_LOCKS: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()


@contextmanager
def evaluating(model: nn.Module) -> Iterator[Handle]:
    """Eval mode without gradients, and a handle, all undone afterwards."""
    with _LOCKS.setdefault(unwrapped(model), threading.RLock()), ExitStack() as stack:
        handle = find_handle(model) or stack.enter_context(apply(model, "default"))
        stack.enter_context(handle._state.lock.exclusive())
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        model.eval()
        stack.enter_context(without_graph())
        yield handle


def call_on(model: nn.Module, batch: Any) -> Any:
    """Call a model on a dict of keyword arguments, a tuple of positional ones, or a tensor."""
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(*batch) if isinstance(batch, tuple | list) else model(batch)
