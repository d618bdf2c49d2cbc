"""The two hooks on the model that turn its call into a training step."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from torchdrop.engine import autograd
from torchdrop.engine.autograd import uncompiled
from torchdrop.engine.call import Arguments, Call
from torchdrop.engine.state import State
from torchdrop.engine.training_call import TrainingCall
from torchdrop.errors import TorchdropError


def _is_running(model: nn.Module) -> bool:
    """Whether the model's forward is on the stack, and so is calling itself."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == "forward" and frame.f_locals.get("self") is model:
            return True
        frame = frame.f_back
    return False


class Hooks:
    """``before`` runs last among the pre-hooks and ``after`` first among the forward hooks.

    All passes so lie inside other hooks, such as FSDP's, which gather the weights once.
    """

    def __init__(self, state: State) -> None:
        self.state = state
        self.ddp: DistributedDataParallel | None = None
        """The wrapper that made the latest call within ``handle.loss``."""
        self._calls: list[Call | None] = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"ddp": None, "_calls": []}

    def before(self, module: nn.Module, args: Any, kwargs: Any) -> Arguments | None:
        state = self.state
        inference = not module.training and not torch.is_grad_enabled() and state.switch.at_rest
        may_have_labels = "labels" in kwargs or len(args) > 1
        if inference and not (state.labelling.loss_fn is not None and may_have_labels):
            return None  # nothing here breaks a compiled graph
        return self._start(module, (args, kwargs))

    def after(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        if not self._calls:
            return None
        # The model runs here, and not in the uncompiled helper, so that torch.compile sees it.
        arguments, output = self._advance((args, kwargs), output)
        while arguments is not None:
            try:
                output = module.forward(*arguments[0], **arguments[1])
            except BaseException:
                self._abandon()
                raise
            arguments, output = self._advance(arguments, output)
        return output

    def recover(self) -> None:
        """Clean up after a Ctrl-C in forward or an error in backward, which no hook sees."""
        if self._calls and not _is_running(self.state.model):
            while self._calls:
                self._abandon()
        if self.state.switch.replayed is not None and not autograd.in_backward():
            self.state.switch.settle()

    @uncompiled
    def _start(self, module: nn.Module, arguments: Arguments) -> Arguments | None:
        state, switch = self.state, self.state.switch
        if module is not state.model:
            raise TorchdropError(
                "torchdrop cannot train under nn.DataParallel or on a shallow copy, whose replicas "
                "share one set of hooks. Start one process for each GPU, with `accelerate launch` "
                "or `torchrun`, or show the process one GPU with CUDA_VISIBLE_DEVICES=0."
            )
        self.recover()
        if self._calls:
            self._calls.append(None)
            return None
        stage = switch.open[-1] if switch.open else None
        if switch.replayed is not None and not switch.replayed.of_root_call:
            stage = switch.replayed  # a checkpoint around the model, within handle.loss
        if stage is not None:
            self.ddp = DistributedDataParallel._get_active_ddp_module()
        is_step = stage is None and module.training
        call = TrainingCall(state, arguments) if is_step else Call(state, stage, arguments)
        self._calls.append(call)
        try:
            return call.start()
        except BaseException:
            self._abandon()
            raise

    @uncompiled
    def _advance(self, arguments: Arguments, output: Any) -> tuple[Arguments | None, Any]:
        call = self._calls[-1]
        if call is None or output is None:  # torch passes None when forward raised
            self._abandon()
            return None, output
        try:
            following, output = call.advance(arguments, output)
        except BaseException:
            self._abandon()
            raise
        if following is None:
            self._calls.pop()
        return following, output

    @uncompiled
    def _abandon(self) -> None:
        if self._calls and (call := self._calls.pop()) is not None:
            call.abandon()
