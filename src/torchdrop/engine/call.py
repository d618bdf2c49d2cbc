"""Takes over a model's call, and turns it into a training step or a single pass."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from torchdrop.engine import torch_internals
from torchdrop.engine.checks.bypass import is_learning
from torchdrop.engine.loss import outputs
from torchdrop.engine.loss.batch import Batch
from torchdrop.engine.method.result import Result
from torchdrop.engine.patching.patch import Changes, Patch
from torchdrop.engine.state import State
from torchdrop.engine.step import run_step
from torchdrop.engine.tensors import tensors_in
from torchdrop.engine.torch_internals import CALL, COMPILED_CALL, uncompiled, uncompiled_frame
from torchdrop.errors import TorchdropError


class ModelCall:
    """Stands in for torch's call of one model.

    Hooks alone cannot do this job: none of them runs after a Ctrl-C in ``forward``. The passes
    still run inside the model's hooks, so FSDP, for one, gathers the weights once a step.
    """

    def __init__(self, state: State) -> None:
        self._state = state
        self._is_installed = self._is_running = False
        self._compiled: Callable[..., Any] | None = None
        self.ddp: nn.parallel.DistributedDataParallel | None = None
        """The wrapper that made the latest call within ``handle.loss``."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"ddp": None, "_compiled": None, "_is_running": False}

    def install(self) -> None:
        attributes = vars(self._state.model)
        attributes[CALL], self._is_installed = self, True
        if attributes.get(COMPILED_CALL) is not None:  # model.compile() came first
            self._compiled, attributes[COMPILED_CALL] = attributes[COMPILED_CALL], self

    def uninstall(self) -> None:
        attributes, self._is_installed = vars(self._state.model), False
        if attributes.get(CALL) is self:
            del attributes[CALL]
        if attributes.get(COMPILED_CALL) is self:
            attributes[COMPILED_CALL] = self._compiled

    @uncompiled_frame
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self._state.model
        if torch.compiler.is_compiling() and self._is_plain_inference(model, args, kwargs):
            return torch_internals.call_with_hooks(model)(*args, **kwargs)
        with ExitStack() as cleanup:
            return self._prepare(cleanup, args, kwargs)(*args, **kwargs)

    @uncompiled
    def _prepare(self, cleanup: ExitStack, args: Any, kwargs: Any) -> Callable[..., Any]:
        """Return torch's call, after putting our passes where it will look for ``forward``."""
        state, model = self._state, self._state.model
        module = torch_internals.module_being_called(model)
        if module is not model or not self._is_installed:
            return torch_internals.call_with_hooks(module)
        call = self._compiled or torch_internals.call_with_hooks(model)
        if not model.training and not torch.is_grad_enabled():
            cleanup.enter_context(state.lock.shared())
            if self._is_plain_inference(model, args, kwargs):
                return call
            cleanup.close()
        cleanup.enter_context(state.lock.exclusive())
        if not self._is_running:  # otherwise the model is calling itself
            swap = Changes()
            cleanup.callback(swap.undo)
            cleanup.callback(setattr, self, "_is_running", False)
            forward = partial(self._forward, swap)
            forward.__wrapped__ = model.forward  # type: ignore[attr-defined]
            self._is_running = True
            swap.set(vars(model), "forward", forward)
        return call

    def check_call(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        """Run as a pre-hook, this refuses a call that needs torchdrop and did not come by here.

        ``torch.compile`` inlines torch's own call. The uncompiled function then breaks its graph,
        so that it calls the model in the ordinary way.
        """
        is_ours = self._is_running and module is self._state.model
        if not is_ours and not self._is_plain_inference(module, args, kwargs):
            self._refuse(module)

    @uncompiled
    def _refuse(self, module: nn.Module) -> None:
        if module is self._state.model:
            raise TorchdropError(
                f"{type(module).__name__} was called in a way that bypasses torchdrop, so the "
                "method would be lost. Under torch.compile, turn nested_graph_breaks off, or "
                "compile with model.compile()."
            )
        raise TorchdropError(
            "torchdrop cannot train under nn.DataParallel or on a shallow copy, whose replicas "
            "share one set of hooks. Start one process for each GPU, with `accelerate launch` "
            "or `torchrun`, or show the process one GPU with CUDA_VISIBLE_DEVICES=0."
        )

    def _is_plain_inference(self, module: nn.Module, args: Any, kwargs: Any) -> bool:
        """Whether the call needs nothing of ours. Nothing here breaks a compiled graph."""
        if module.training or torch.is_grad_enabled() or self._state.switch.active is not None:
            return False
        return self._state.labels.loss_fn is None or not ("labels" in kwargs or len(args) > 1)

    @uncompiled_frame
    def _forward(self, swap: Changes, /, *args: Any, **kwargs: Any) -> Any:
        batch, is_step = self._start(swap, (args, kwargs))
        if not is_step:
            return self._single_pass(batch)
        output, loss = run_step(
            self._state, partial(self._training_pass, batch), in_model_call=True
        )
        return self._with_step_loss(batch, output, loss)

    @uncompiled
    def _start(self, swap: Changes, arguments: Any) -> tuple[Batch, bool]:
        swap.undo()
        state = self._state
        placement = state.placement()
        is_step = state.switch.for_model_call is None and state.model.training
        batch = Batch(placement.view, state.labels, arguments, is_step and placement.regularizes)
        if batch.regularizes and batch.has_cache and is_learning(state.model):
            raise TorchdropError(
                f"{type(state.objective).__name__} runs the model more than once, which would "
                "write to the key-value cache that was passed in more than once. Train without "
                "one, or make a fresh one inside the function given to handle.loss(...)."
            )
        return batch, is_step

    @uncompiled_frame
    def _training_pass(self, batch: Batch, patch: Patch) -> tuple[Any, Result | None]:
        args, kwargs = batch.arguments(patch, in_step=True)
        return batch.read(self._state.model.forward(*args, **kwargs))

    @uncompiled
    def _with_step_loss(self, batch: Batch, output: Any, loss: torch.Tensor | None) -> Any:
        if loss is None and batch.regularizes and is_learning(self._state.model):
            raise TorchdropError(_no_loss_message(self._state))
        if loss is None or not (batch.regularizes or self._state.labels.loss_fn):
            return output
        return outputs.replace_loss(output, loss * batch.scale)

    @uncompiled_frame
    def _single_pass(self, batch: Batch) -> Any:
        """Run the model once: in eval mode, or within a pass that is already open."""
        state, patch = self._state, self._state.switch.for_model_call
        since = torch_internals.graph_position()
        args, kwargs = batch.arguments(patch, in_step=False)
        is_eager = torch_internals.compiler_callback() is None
        if patch is not None and patch.is_forced and is_eager and not torch_internals.in_backward():
            with state.first_passes.finding_dropout(patch, state.progress):
                output = state.model.forward(*args, **kwargs)
            if state.first_passes.must_repeat:
                state.switch.restore()
                output = state.model.forward(*args, **kwargs)
        else:
            output = state.model.forward(*args, **kwargs)
        self.after_single_pass(output, since)
        return batch.with_loss(output)

    @uncompiled
    def after_single_pass(self, output: Any, since: int) -> None:
        """Prepare for a backward pass through an output that no step of its own has made."""
        state, patch = self._state, self._state.switch.for_model_call
        if patch is not None:
            self.ddp = torch_internals.calling_ddp() or self.ddp
            state.switch.repeat_in_backward(patch, tensors_in(output), since, encloses_call=True)
        else:
            state.loop_checks.expect_no_backward(state.placement(), tensors_in(output), since)


def _no_loss_message(state: State) -> str:
    name = type(state.objective).__name__
    if state.labels.loss_fn is not None:
        return (
            f"{name} has no loss to regularise, because the call had no labels. Use "
            "model(x, labels=y).loss. For a forward without training, use model.eval()."
        )
    return (
        f"{name} has no loss to regularise: {type(state.model).__name__} returned none. Pass it "
        "its labels. If the loss is computed outside the model, as with Trainer's label "
        "smoothing or compute_loss_func, give it to td.apply(..., loss_fn=) instead, or use "
        "handle.loss(...). For a forward without training, use model.eval()."
    )
