"""A call of the model that is a whole training step."""

from __future__ import annotations

import copy
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from torchdrop.engine import autograd, outputs
from torchdrop.engine.call import ITEMS, Arguments, Call
from torchdrop.engine.method.result import Result
from torchdrop.engine.stage import Inputs
from torchdrop.engine.state import State
from torchdrop.engine.step import Step
from torchdrop.engine.trees import is_cache, tensors_in
from torchdrop.errors import TorchdropError


def _is_batch_object(value: Any) -> bool:
    if callable(value) or isinstance(value, Tensor) or is_cache(value):
        return False
    return any(True for _ in tensors_in(getattr(value, "__dict__", None)))


def _copies(inputs: Inputs) -> Inputs:
    """Copies of the tensors, the dicts and the batch objects among some arguments."""
    copies: Inputs = {}
    for name, value in inputs.items():
        if isinstance(value, Tensor) and name != ITEMS:
            copies[name] = value.clone()
        elif type(value) is dict:
            copies[name] = value | _copies(value)
        elif _is_batch_object(value):
            copies[name] = copy.copy(value)
    return copies


class TrainingCall(Call):
    """Torch runs the first pass, and the forward hook the rest."""

    def __init__(self, state: State, arguments: Arguments) -> None:
        super().__init__(state, None, arguments)
        self._regularises = state.objective._regularises
        self._learns = state.learns()
        if self._regularises and self._learns and any(map(is_cache, self.given.values())):
            raise TorchdropError(
                f"{type(state.objective).__name__} runs the model more than once, which would "
                "write to the key-value cache that was passed in more than once. Train without "
                "one, or make a fresh one inside the function given to handle.loss(...)."
            )
        self.step = Step(state)
        self._open = ExitStack()
        self._changes: Inputs = {}
        self._is_rehearsal = False
        self._probe: Tensor | None = None
        self._scale: Tensor | float = 1.0

    def start(self) -> Arguments:
        arguments = self._begin()
        # Torch chose the model's forward before this hook ran, so wrappers on it come too late.
        assert self.stage is not None
        model = self.state.model
        if model in self.stage.wrapped:
            self._is_rehearsal = True
            self._open.enter_context(autograd.without_graph())
            self._open.enter_context(self.state.switch.showing(self.state.layout.rehearsal()))
        elif model in self.stage.scopes:
            self._open.enter_context(self.stage.scopes[model].mode)
        return arguments

    def _begin(self) -> Arguments:
        self.stage = self.step.begin()
        self.stage.of_root_call = True
        # Each pass gets copies, as a model may write to its input or pop labels from a dict.
        changes = self._rewritten(_copies(self.inputs) if self._regularises else {})
        self._probe = None
        if self.inputs.get(ITEMS) is not None and self.state.honours_items is None:
            if torch.is_grad_enabled():
                # The graph will show whether the model divides by it.
                self._probe = torch.as_tensor(self.inputs[ITEMS]).float().clone().requires_grad_()
                changes[ITEMS] = self._probe
            elif self._regularises:
                changes[ITEMS] = None
        self._changes = changes
        return self._arguments(self.inputs | changes)

    def abandon(self) -> None:
        self._open.close()
        self.step.abandon()

    def advance(self, arguments: Arguments, output: Any) -> tuple[Arguments | None, Any]:
        self._open.close()
        if self._is_rehearsal:
            self._is_rehearsal = False
            return arguments, None
        # Later passes get what the user's own hooks made of the arguments, less our changes.
        seen = self._by_name(arguments)
        ours = {name for name, value in self._changes.items() if seen.get(name) is value}
        self.inputs = self.inputs | {k: v for k, v in seen.items() if k not in ours}
        self.step.end(*self._read(output))
        if self.step.run is not None:
            return self._begin(), None
        loss, output = self.step.finish(), self.step.output
        if loss is None or not (self._regularises or self.state.labelling.loss_fn):
            return None, output
        return None, outputs.replace_loss(output, loss * self._scale)

    def _read(self, output: Any) -> tuple[Any, Result | None]:
        """The pass's output with a loss in it, and its result on mean scale."""
        state, labelling = self.state, self.state.labelling
        if labelling.loss_fn is not None and self.given.get("labels") is not None:
            result, targets = self._apply_loss_fn(output)
            assert result.logits is not None
            output = outputs.add_loss(output, result.loss, result.logits)
            self._scale = self._share(targets)
            return output, self._result(result.loss, result.logits, targets)
        loss = outputs.loss_of(output)
        if loss is not None and self._is_auxiliary(output, loss):
            loss = None
        if loss is None:
            if self._regularises and self._learns:
                raise TorchdropError(self._no_loss())
            return output, None
        if self._probe is not None:
            state.honours_items = autograd.is_near_top(self._probe, loss)
        scaled = bool(state.honours_items) and self.given.get(ITEMS) is not None
        if not scaled and not self._regularises:
            return output, Result(loss.mean())
        logits = outputs.logits_of(output, self.anatomy.head_width)

        def mean_loss(targets: Tensor | None) -> Tensor:
            return loss / self._share(targets) if scaled else loss

        aligned = labelling.targets(self.anatomy, self.given, logits, mean_loss)
        self._scale = self._share(aligned) if scaled else 1.0
        return output, self._result(mean_loss(aligned), logits, aligned)

    def _is_auxiliary(self, output: Any, loss: Tensor) -> bool:
        """Whether the unnamed scalar in a tuple is a side term, such as a router's balance."""
        if type(output) is not tuple or not loss.requires_grad or self.state.loss_is_confirmed:
            return False
        logits = outputs.logits_of(output, self.anatomy.head_width)
        self.state.loss_is_confirmed = logits is None or autograd.trains_the_head(loss, logits)
        return not self.state.loss_is_confirmed

    def _result(self, loss: Tensor, logits: Tensor | None, targets: Tensor | None) -> Result:
        if not self._regularises:
            return Result(loss)
        return self.state.labelling.result(self.anatomy, loss, logits, targets)

    def _no_loss(self) -> str:
        name = type(self.state.objective).__name__
        if self.state.labelling.loss_fn is not None:
            return (
                f"{name} has no loss to regularise, because the call had no labels. Use "
                "model(x, labels=y).loss. For a forward without training, use model.eval()."
            )
        return (
            f"{name} has no loss to regularise: {self.anatomy.name} returned none. Pass it its "
            "labels. If the loss is computed outside the model, as with Trainer's label smoothing "
            "or compute_loss_func, give it to td.apply(..., loss_fn=) instead, or use "
            "handle.loss(...). For a forward without training, use model.eval()."
        )
