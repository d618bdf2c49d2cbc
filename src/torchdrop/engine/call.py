"""Takes over a model's call, and turns it into a training step or a single pass."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NoReturn

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from torchdrop.engine import torch_internals
from torchdrop.engine.checks.bypass import is_learning
from torchdrop.engine.loss.batch import Arguments, Batch, for_loss_fn
from torchdrop.engine.method.objective import Pass
from torchdrop.engine.method.result import Result
from torchdrop.engine.patching.patch import Changes, Patch
from torchdrop.engine.recording import is_recorded
from torchdrop.engine.state import State
from torchdrop.engine.step import run_step
from torchdrop.engine.tensors import tensors_in
from torchdrop.engine.torch_internals import (
    CALL,
    COMPILED_CALL,
    inlined_or_eager,
    uncompiled,
    uncompiled_frame,
)
from torchdrop.errors import TorchdropError


def _compile_nothing(_: torch.Tensor) -> None:
    """``fullgraph=True`` refuses a call in which it met no frame to compile."""


class _Entry:
    """One call of the model that is under way."""

    def __init__(self) -> None:
        self.swap = Changes()
        self.hook: RemovableHandle | None = None
        self.held_back: dict[str, Any] = {}
        self.is_in_forward = False
        self.reference: Patch | None = None
        """The dense patch of a call that computes a reference."""

    @uncompiled_frame
    def unswap(self, *_: object) -> None:
        """The first pre-hook. Torch has looked ``forward`` up, and no hook should see ours."""
        self.swap.undo()
        if self.hook is not None:
            self.hook.remove()


class ModelCall:
    """Stands in for torch's call of one model.

    Hooks alone cannot do this job: none of them runs after a Ctrl-C in ``forward``. The passes
    still run inside the model's hooks, so FSDP, for one, gathers the weights once a step.
    """

    _whole_step: Callable[..., Any] | None = None

    def __init__(self, state: State) -> None:
        self._state = state
        self._is_installed = False
        self._entries: list[_Entry] = []
        self._compiled: Callable[..., Any] | None = None
        self.ddp: nn.parallel.DistributedDataParallel | None = None
        """The wrapper that made the latest call within ``handle.loss``."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        torch_internals.make_compiler_notice_hooks()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"ddp": None, "_compiled": None, "_whole_step": None, "_entries": []}

    @property
    def is_installed(self) -> bool:
        return self._is_installed

    def install(self) -> None:
        torch_internals.make_compiler_notice_hooks()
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
        if torch.compiler.is_dynamo_compiling():
            self._state.require_recordable()
            return self._traced_call(args, kwargs)
        with ExitStack() as cleanup:
            return self._prepare(cleanup, args, kwargs)(*args, **kwargs)

    def _traced_call(self, args: Any, kwargs: Any) -> Any:
        """The call within a compiled function. It changes no real module, so it needs no lock."""
        model, entry = self._state.model, _Entry()
        self._state.expect_progress()
        if not (self._entries and self._entries[-1].is_in_forward):
            self._entries.append(entry)
            entry.swap.set(vars(model), "forward", partial(self._forward, entry))
        output = torch_internals.call_with_hooks(model)(*args, **kwargs)
        self._leave(entry)
        return output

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
        if not (self._entries and self._entries[-1].is_in_forward):  # or the model calls itself
            entry = _Entry()
            cleanup.callback(self._leave, entry)
            self._entries.append(entry)
            forward = partial(self._forward, entry)
            entry.swap.set(vars(model), "forward", forward)
            if not torch.jit.is_tracing():  # which looks forward up after the hooks
                entry.hook = model.register_forward_pre_hook(entry.unswap, prepend=True)
        return call

    @uncompiled_frame
    def _leave(self, entry: _Entry) -> None:
        entry.unswap()
        if entry in self._entries:
            self._entries.remove(entry)

    @uncompiled_frame
    def check_call(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Run as a pre-hook, this refuses a call that needs torchdrop and did not come by here.

        ``torch.compile`` inlines torch's own call. The uncompiled function then breaks its graph,
        so that it calls the model in the ordinary way.
        """
        if self._is_plain_inference(module, args, kwargs):
            return None
        if module is not self._state.model or not self._entries:
            self._refuse(module)
        return self._hold_back_labels(module, args, kwargs)

    @inlined_or_eager
    def _hold_back_labels(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Keep the arguments of ``loss_fn`` from later hooks, which expect the model's."""
        state, entry = self._state, self._entries[-1]
        if entry.is_in_forward or state.labels.loss_fn is None:
            return None
        names = for_loss_fn(module)
        entry.held_back = {name: kwargs[name] for name in names if name in kwargs}
        return args, {name: value for name, value in kwargs.items() if name not in names}

    @uncompiled
    def _refuse(self, module: nn.Module) -> NoReturn:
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

    @inlined_or_eager
    def _is_plain_inference(self, module: nn.Module, args: Any, kwargs: Any) -> bool:
        """Whether the call needs nothing of ours. Nothing here breaks a compiled graph."""
        if module.training or torch.is_grad_enabled() or self._state.switch.active is not None:
            return False
        return self._state.labels.loss_fn is None or not ("labels" in kwargs or len(args) > 1)

    @uncompiled_frame
    def _forward(self, entry: _Entry, /, *args: Any, **kwargs: Any) -> Any:
        entry.unswap()
        entry.is_in_forward = True
        try:
            arguments = (args, kwargs | entry.held_back)
            if not self._starts_step(entry):
                return self._single_pass(self._batch(arguments, is_step=False))
            output = self._step_runner()(arguments)
            self._state.after_step()
            return output
        finally:
            entry.is_in_forward = False
            if entry.reference is not None:
                self._end_reference(entry.reference)

    @uncompiled_frame
    def _step_runner(self) -> Callable[[Arguments], Any]:
        """Under ``torch.compile``, the first step is eager, and the next is traced as a whole."""
        if torch.compiler.is_compiling() or torch_internals.compiler_callback() is None:
            return self._step
        if not self._state.has_stepped:
            _compile_nothing(torch.empty(0))
            return self._eager_step
        if self._whole_step is None:
            self._whole_step = torch_internals.with_own_graphs(self._trace_step)
        return self._whole_step

    @uncompiled
    def _eager_step(self, arguments: Arguments) -> Any:
        return self._step(arguments)

    def _trace_step(self, arguments: Arguments) -> Any:
        """The frame that is compiled. If its graph breaks, each pass is compiled on its own."""
        return self._step(arguments)

    @uncompiled_frame
    def _step(self, arguments: Arguments) -> Any:
        if torch.compiler.is_compiling():
            self._state.require_recordable()
        batch = self._batch(arguments, is_step=True)
        run_pass = partial(self._training_pass, batch)
        return self._with_step_loss(batch, *run_step(self._state, run_pass, in_model_call=True))

    @inlined_or_eager
    def _end_reference(self, patch: Patch) -> None:
        self._state.switch.pop(patch)

    @inlined_or_eager
    def _starts_step(self, entry: _Entry) -> bool:
        state = self._state
        placement = state.placement()
        is_step = state.switch.for_model_call is None and placement.view.is_training
        if is_step and not placement.changes_nothing and state.references.is_reference():
            entry.reference = state.patch(Pass(noisy=False), updates_statistics=True)
            state.switch.push(entry.reference)
            return False
        return is_step

    @inlined_or_eager
    def _batch(self, arguments: Arguments, *, is_step: bool) -> Batch:
        state = self._state
        placement = state.placement()
        regularizes, needs_logits = is_step and placement.regularizes, state.objective.needs_logits
        batch = Batch(placement.view, state.labels, arguments, regularizes, needs_logits)
        if batch.regularizes and batch.has_cache and is_learning(state.model):
            raise TorchdropError(
                f"{type(state.objective).__name__} runs the model more than once, which would "
                "write to the key-value cache that was passed in more than once. Train without "
                "one, or make a fresh one inside the function given to handle.loss(...)."
            )
        return batch

    @uncompiled_frame
    def _training_pass(self, batch: Batch, patch: Patch) -> tuple[Any, Result | None]:
        args, kwargs = batch.arguments(patch, in_step=True)
        return batch.read(self._state.model.forward(*args, **kwargs))

    @inlined_or_eager
    def _with_step_loss(self, batch: Batch, output: Any, loss: torch.Tensor | None) -> Any:
        if loss is None and batch.regularizes and is_learning(self._state.model):
            raise TorchdropError(_no_loss_message(self._state))
        if loss is None or not (batch.regularizes or self._state.labels.loss_fn):
            return output
        return batch.with_step_loss(output, loss)

    @uncompiled_frame
    def _single_pass(self, batch: Batch) -> Any:
        """Run the model once: in eval mode, or within a pass that is already open."""
        state, patch = self._state, self._state.switch.for_model_call
        if torch.compiler.is_dynamo_compiling():
            args, kwargs = batch.arguments(patch, in_step=False)
            return batch.with_loss(state.model.forward(*args, **kwargs))
        since = torch_internals.graph_position()
        args, kwargs = batch.arguments(patch, in_step=False)
        is_eager = torch_internals.compiler_callback() is None and not is_recorded()
        if patch is not None and patch.is_forced and is_eager and not torch_internals.in_backward():
            with state.first_passes.finding_dropout(patch, state.progress):
                output = state.model.forward(*args, **kwargs)
            if state.first_passes.found_dropout:
                state.switch.restore()  # for the later calls under this patch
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
    if state.placement().view.embedder is state.model:
        return (
            f"{name} has no loss to regularise, since sentence-transformers computes it outside "
            "the model. Apply to the loss, which holds the model: td.apply(loss, ...), and then "
            "pass both to the trainer as usual."
        )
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
