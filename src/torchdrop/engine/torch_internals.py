"""Every private name of torch that the library uses, so that a new torch is checked in one file."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from types import FrameType, FunctionType, MethodType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.nn.modules.dropout import _DropoutNd
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

_F = TypeVar("_F", bound=Callable[..., Any])
_frames: Any = torch._C._dynamo.eval_frame
_COPIES, _PROXY_MODE = count(), torch._C._TorchDispatchModeKey.PROXY

DropoutModule = _DropoutNd
"""The base class of ``nn.Dropout``, ``nn.Dropout2d`` and the like."""

# Calling a module

CALL, COMPILED_CALL = "_call_impl", "_compiled_call_impl"
"""``module(...)`` runs the second attribute if ``module.compile()`` set it, and else the first."""


def call_with_hooks(module: nn.Module) -> Callable[..., Any]:
    """Torch's own call of a module, which runs its pre-hooks, ``forward`` and its forward hooks."""
    return partial(type(module)._call_impl, module)


def running_module(frame: FrameType | None) -> tuple[nn.Module | None, list[str]]:
    """The innermost module whose call is on the stack, and the functions running within it."""
    functions: list[str] = []
    while frame is not None:
        if frame.f_code is nn.Module._call_impl.__code__:
            return frame.f_locals["self"], functions
        functions.append(frame.f_code.co_name)
        frame = frame.f_back
    return None, functions


def module_being_called(default: nn.Module) -> nn.Module:
    """For an object stored under ``CALL``, which gets no ``self``: the module that is calling it.

    That is ``default``, unless it is a shallow copy, which holds the same object.
    """
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not nn.Module._wrapped_call_impl.__code__:
        frame = frame.f_back
    caller = default if frame is None else frame.f_locals["self"]
    return caller if vars(caller).get(CALL, caller) is vars(default).get(CALL) else default


# A module's own dicts, without the copies that torch's public methods make


def children_of(module: nn.Module) -> dict[str, Any]:
    return module._modules


def parameters_of(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffers_of(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def pre_hooks_of(module: nn.Module) -> dict[int, Any]:
    return module._forward_pre_hooks


HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
"""The attributes of a module that hold its hooks, each in a dict."""


# The compiler and other wrappers


def uncompiled(function: _F) -> _F:
    """Keep ``torch.compile`` out of a function and of all that it calls.

    This is ``torch.compiler.disable``, without importing the compiler when it is applied.
    """
    return cast(_F, torch._disable_dynamo(function))


def _skipping(function: _F, callees: str) -> _F:
    action = _frames._FrameAction
    strategy = _frames._FrameExecStrategy(action.SKIP, getattr(action, callees))
    _frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def uncompiled_frame(function: _F) -> _F:
    """Never compile a function as a frame of its own. What it calls is still compiled."""
    return _skipping(function, "DEFAULT")


def inlined_or_eager(function: _F) -> _F:
    """Compile a function only as a part of its caller's graph. Otherwise it is ``uncompiled``."""
    return _skipping(function, "SKIP")


def fixed_when_compiled(function: _F) -> _F:
    """Have the compiler run a function once and keep its result, and not trace it.

    This is ``torch.compiler.assume_constant_result``, without importing the compiler.
    """
    vars(function)["_dynamo_marked_constant"] = True
    return function


@inlined_or_eager
def with_own_graphs(method: _F) -> _F:
    """A copy of a bound method, which the compiler takes for another function.

    It keeps graphs, a limit on their number, and its failures with a function's code.
    """
    bound = cast(MethodType, method)
    function = cast(FunctionType, bound.__func__)
    code = function.__code__.replace(co_name=f"{function.__name__}_{next(_COPIES)}")
    return cast(_F, MethodType(FunctionType(code, function.__globals__), bound.__self__))


def make_compiler_notice_hooks() -> None:
    """Or it would run a graph that it built for an untouched model of the same class."""
    if torch._dynamo.config.skip_nnmodule_hook_guards:
        torch._dynamo.config.skip_nnmodule_hook_guards = False
        torch._dynamo.reset_code_caches()


def break_graph(message: str) -> None:
    torch._dynamo.graph_break(msg=message)


def is_tracing() -> bool:
    """Whether ``torch.jit.trace`` or ``make_fx`` is recording."""
    return torch._C._is_tracing() or torch._C._get_dispatch_mode(_PROXY_MODE) is not None


COMPILES_PATCHES = torch.__version__ >= "2.14"
"""Whether the compiler is known to follow a ``forward`` that is replaced while it traces."""

compiler_callback: Callable[[], object] = _frames.get_eval_frame_callback
"""Returns None unless ``torch.compile`` will compile what the caller calls next."""


def inside_compile_wrapper(module: nn.Module) -> nn.Module | None:
    """The module that ``torch.compile`` wrapped, or None if this is no such wrapper."""
    return module._modules.get("_orig_mod")


def calling_ddp() -> nn.parallel.DistributedDataParallel | None:
    """The DDP wrapper whose ``forward`` is running, if any."""
    return nn.parallel.DistributedDataParallel._get_active_ddp_module()


def in_function_transform() -> bool:
    """Whether ``torch.func.vmap``, ``grad`` or the like is running."""
    return torch._C._are_functorch_transforms_active()


def call_past_mode(function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Run one of torch's Python functions so that the active mode sees only the calls inside it."""
    if hasattr(torch.overrides, "redispatch_function"):
        return torch.overrides.redispatch_function(function, types, args, kwargs)
    # Older versions lack that. A copy of the function that skips its check for modes does as well.
    names = function.__globals__ | {"has_torch_function": lambda _: False}
    return FunctionType(function.__code__, names, argdefs=function.__defaults__)(*args, **kwargs)


# Single operations

DispatchMode = TorchDispatchMode
"""The base class of a context that sees each operation, below autograd and autocast."""


def writes_to_input(operation: Any) -> bool:
    return operation._schema.is_mutable


def map_tensors(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """A copy of nested tuples, lists and dicts, with each tensor in them changed."""
    return tree_map_only(Tensor, change, value)


# Autograd


def version_of(tensor: Tensor) -> int:
    """A counter that rises each time that the tensor is changed in place."""
    return tensor._version


def base_of(tensor: Tensor) -> Tensor:
    """The tensor of which this one is a view, or else itself."""
    return tensor if tensor._base is None else tensor._base


graph_position: Callable[[], int] = torch.autograd._get_sequence_nr
"""Returns the number that the next node of the autograd graph will get."""


def on_backward(tensors: list[Tensor], callback: Callable[[], None], since: int = 0) -> None:
    """Call back when backward reaches one of the tensors that were made from ``since`` on."""
    for tensor in {id(tensor): tensor for tensor in tensors}.values():
        if tensor.grad_fn is not None and tensor.grad_fn._sequence_nr() >= since:
            tensor.register_hook(lambda _: callback())


def after_backward(callback: Callable[[], None]) -> None:
    """Call back once when the running backward pass ends, whether it succeeds or raises."""

    def on_success() -> None:
        once()

    # After an error, autograd does not run its queued callbacks, but it does release them.
    once = weakref.finalize(on_success, callback)
    torch.autograd.Variable._execution_engine.queue_callback(on_success)


def is_saving_through_hooks() -> bool:
    """Whether tensors are saved for backward by way of hooks, as in a non-re-entrant checkpoint."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def backward_is_training() -> bool:
    """True in ``loss.backward()``, false in ``torch.autograd.grad``, as for a saliency map."""
    return torch.autograd._is_checkpoint_valid()


def graph_below(tensors: list[Tensor]) -> Iterator[Any]:
    """The nodes of the autograd graph that made the tensors, nearest first."""
    nodes: list[Any] = [tensor.grad_fn for tensor in tensors if tensor.grad_fn]
    seen = set(nodes)
    for node in nodes:
        yield node
        for below, _ in node.next_functions:
            if below is not None and below not in seen:
                seen.add(below)
                nodes.append(below)
