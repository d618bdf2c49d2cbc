"""What the engine needs from autograd and the compiler, some of it private to torch."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from torchdrop.engine.trees import tensors_in

_F = TypeVar("_F", bound=Callable[..., Any])


def uncompiled(function: _F) -> _F:
    """``torch.compiler.disable``, without importing the compiler when torchdrop is imported."""
    return cast(_F, torch._disable_dynamo(function))


@contextmanager
def without_graph() -> Iterator[None]:
    try:
        with torch.no_grad():
            yield
    finally:
        # Autocast would reuse the weights that it cast here, and they have no gradient.
        torch.clear_autocast_cache()


def graph_position() -> int:
    """The number that the next node of the graph will get."""
    return torch.autograd._get_sequence_nr()


def on_backward(output: Any, callback: Callable[[], None], *, since: int = 0) -> None:
    """Call back when backward reaches a tensor of ``output`` that was made from ``since`` on."""
    for tensor in tensors_in(output):
        if tensor.grad_fn is not None and tensor.grad_fn._sequence_nr() >= since:
            tensor.register_hook(lambda _: callback())


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def backward_is_training() -> bool:
    """True in ``loss.backward()``, false in ``torch.autograd.grad``, as for a saliency map."""
    return torch.autograd._is_checkpoint_valid()


def graph_below(output: Any) -> Iterator[Any]:
    """The nodes of the graph that made ``output``'s tensors, nearest first."""
    nodes: list[Any] = [tensor.grad_fn for tensor in tensors_in(output) if tensor.grad_fn]
    seen = set(nodes)
    for node in nodes:
        yield node
        for below, _ in node.next_functions:
            if below is not None and below not in seen:
                seen.add(below)
                nodes.append(below)


def trains_the_head(loss: Tensor, logits: Tensor) -> bool:
    """Whether the parameter nearest to the logits gets a gradient from the loss."""
    nearest = next((node for node in graph_below(logits) if hasattr(node, "variable")), None)
    return nearest is None or nearest in graph_below(loss)


def is_near_top(leaf: Tensor, loss: Tensor, depth: int = 6) -> bool:
    """Whether ``leaf`` enters in the last few operations that made ``loss``."""
    nodes: list[Any] = [loss.grad_fn]
    for _ in range(depth):
        nodes = [below for node in nodes if node is not None for below, _ in node.next_functions]
        if any(getattr(node, "variable", None) is leaf for node in nodes):
            return True
    return False
