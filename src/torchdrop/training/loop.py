"""The training loop of ``train``, ``compare`` and ``fit``.

Accelerate connects the processes and shares the data out among them. There is no ``Accelerator``,
since one fixes the precision for the whole process and changes the model for good. So trainings
can follow each other on one model, and a launcher's settings cannot change what runs.
"""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any, TypedDict

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import torchdrop as td
from torchdrop.callbacks.shared import load_own_state, named_metrics, states_of_all_ranks
from torchdrop.engine.patching import randomness
from torchdrop.errors import DivergedError, TorchdropError
from torchdrop.settings import Precision
from torchdrop.training import distributed
from torchdrop.training.batches import Batch
from torchdrop.training.hardware import attention_for

_HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}


class LoopState(TypedDict):
    """What an exact resume needs, beside the model's weights."""

    step: int
    optimizer: dict[str, Any]
    scaler: dict[str, Any]
    handles: list[dict[str, Any]]
    """The handle's state in each process."""
    random: dict[str, Any]
    """The state of this process's generators."""


class TrainingLoop:
    """Updates a model that has a method applied, on the device where the model is.

    A step is one update of the weights. Steps read nothing from an accelerator, so the host can
    prepare the next one meanwhile. Only ``metrics`` and the end of ``train`` wait for the device.

    Args:
        learning_rate: Returns the rate after a number of steps.
        steps: The length of the training.
        max_grad_norm: Larger gradients are scaled down to this norm.
        compiles: Says which batches run through ``torch.compile``. By default none does.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        learning_rate: Callable[[int], float],
        steps: int,
        precision: Precision = "fp32",
        max_grad_norm: float = math.inf,
        compiles: Callable[[Batch], bool] | None = None,
    ) -> None:
        self._compiles = compiles
        self._compiled: Any = None
        self.model, self.optimizer, self.learning_rate = model, optimizer, learning_rate
        self.steps, self.precision, self.max_grad_norm = steps, precision, max_grad_norm
        self.handle = td.handle_of(model)
        self.step = 0
        """The number of steps that are done."""
        self._parameters = list(model.parameters())
        self.device = self._parameters[0].device
        self._scaler = torch.GradScaler(self.device.type, enabled=precision == "fp16")
        self._grad_norm = torch.zeros((), device=self.device)
        self._loss_sum, self._steps_summed = torch.zeros((), device=self.device), 0
        self._first_bad_step = torch.zeros((), dtype=torch.long, device=self.device)

    def train(
        self,
        updates: Iterator[list[Batch]],
        after_step: Callable[[], None],
        time_used: Callable[[], float] | None = None,
    ) -> None:
        """Take the remaining steps. The model is left in eval mode, without gradients.

        Args:
            updates: The batches of each step, from ``step`` on.
            after_step: Called after each step. It may evaluate the model, or save it.
            time_used: Returns the share of the allowed time that has passed. Where the steps lag
                behind it, the schedules skip ahead, so training ends in time and at their end.

        Raises:
            DivergedError: If the loss turns NaN or infinite.
        """
        forward = self.model
        if distributed.count() > 1:
            # A method may skip a layer, which then gets no gradient.
            forward = DistributedDataParallel(self.model, find_unused_parameters=True)
        self.model.train().zero_grad()
        try:
            if self._compiles is not None:
                self._compiled = torch.compile(forward, dynamic=False)
                updates = self._rehearsed(updates) if 0 < self.step < self.steps else updates
            position = self._advance(time_used)
            while position < self.steps:
                self.train_step(forward, next(updates), self.learning_rate(position))
                position = self._advance(time_used)
                after_step()
            self._stop_if_diverged()
        finally:
            self.model.eval().zero_grad()

    def _rehearsed(self, updates: Iterator[list[Batch]]) -> Iterator[list[Batch]]:
        """Run one batch and leave no trace, so that a resumed run needs no step that is eager.

        A model's first step is never compiled, and would draw other masks than a compiled one.
        """
        first = next(updates)
        state, buffers = self.handle.state_dict(), [x.clone() for x in self.model.buffers()]
        with randomness.forked(self.model), self.autocast():
            self.model(**send_to_device(first[0], self.device))
        self.handle.load_state_dict(state)
        for buffer, before in zip(self.model.buffers(), buffers, strict=True):
            buffer.copy_(before)
        return itertools.chain([first], updates)

    def _loss(self, forward: Any, batch: Batch) -> torch.Tensor:
        if self._compiles is None or not self._compiles(batch):
            return forward(**batch).loss
        from torch._dynamo.exc import BackendCompilerFailed

        try:
            return self._compiled(**batch).loss
        except BackendCompilerFailed as error:
            raise TorchdropError(
                "--compile failed. It needs a C++ compiler, or Triton on a GPU. Install that, or "
                f"leave the flag out. The cause: {error.inner_exception}"
            ) from error

    def _advance(self, time_used: Callable[[], float] | None) -> int:
        """Return the place in the schedules, in steps, and move the handle's progress there."""
        # In whole steps, so that a training that keeps up does not depend on the clock at all.
        position = max(self.step, int(time_used() * self.steps) if time_used else 0)
        self.handle.progress = min(position / self.steps, 1.0)
        return position

    def train_step(self, forward: Any, batches: list[Batch], learning_rate: float) -> None:
        """Update the weights once. ``forward`` is the model, or the wrapper that averages it."""
        if not self.model.training:
            self.model.train()
        batches = send_to_device(batches, self.device, non_blocking=True)

        # Each batch's loss is a mean, so it is weighted by its share of all the step's labels.
        labels = torch.stack([batch["labels"].ne(-100).sum() for batch in batches])
        shares = labels / distributed.total(labels.sum()).clamp(min=1)
        for i, batch in enumerate(batches):
            is_shared_later = forward is not self.model and i < len(batches) - 1
            attention = attention_for(self.precision, batch.get("input_ids"))
            with attention, forward.no_sync() if is_shared_later else nullcontext():
                with self.autocast():
                    loss = self._loss(forward, batch).float() * shares[i]
                # The processes' gradients are averaged, and should be summed.
                self._scaler.scale(loss * distributed.count()).backward()
            self._loss_sum += loss.detach()

        self.step, self._steps_summed = self.step + 1, self._steps_summed + 1
        is_first_bad = ~self._loss_sum.isfinite() & (self._first_bad_step == 0)
        self._first_bad_step += is_first_bad * self.step
        if self.device.type == "cpu" and distributed.count() == 1:  # here, looking costs nothing
            self._stop_if_diverged()

        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        self._scaler.unscale_(self.optimizer)
        self._grad_norm = nn.utils.clip_grad_norm_(self._parameters, self.max_grad_norm)
        self._scaler.step(self.optimizer)
        self._scaler.update()
        self.optimizer.zero_grad()

    def autocast(self) -> torch.autocast | nullcontext[None]:
        """Return a context that computes in the training's precision."""
        if self.precision not in _HALF:
            return nullcontext()
        # With its cache, a method's passes would add up their gradients in half precision.
        return torch.autocast(self.device.type, _HALF[self.precision], cache_enabled=False)

    def metrics(self) -> dict[str, float]:
        """Return the mean loss since the last call, and the last step's other figures.

        All processes must call this together.

        Raises:
            DivergedError: If the loss has turned NaN or infinite.
        """
        self._stop_if_diverged()
        loss = float(distributed.total(self._loss_sum)) / self._steps_summed
        self._loss_sum, self._steps_summed = torch.zeros_like(self._loss_sum), 0
        return {
            "loss": loss,
            "grad_norm": float(self._grad_norm),
            "learning_rate": self.optimizer.param_groups[0]["lr"],
            **named_metrics(self.handle),
        }

    def _stop_if_diverged(self) -> None:
        if steps := list(filter(None, distributed.gather([int(self._first_bad_step)]))):
            raise DivergedError("The loss turned", min(steps))

    def state_dict(self) -> LoopState:
        """Return the state after ``step`` steps. All processes must call this together."""
        generators = {
            "python": random.getstate(),
            "numpy": np.random.get_state(),
            "cpu": torch.get_rng_state(),
        }
        if (kind := self.device.type) != "cpu":
            generators[kind] = torch.get_device_module(kind).get_rng_state(self.device)
        return {
            "step": self.step,
            "optimizer": self.optimizer.state_dict(),
            "scaler": self._scaler.state_dict(),
            "handles": states_of_all_ranks(self.handle),
            "random": generators,
        }

    def load_state_dict(self, state: LoopState) -> None:
        """Go on from a ``state_dict``, once the model has the weights of that step."""
        self.step, generators = state["step"], state["random"]
        self.optimizer.load_state_dict(state["optimizer"])
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])
        load_own_state(self.handle, state["handles"])
        random.setstate(generators["python"])
        np.random.set_state(generators["numpy"])
        torch.set_rng_state(generators["cpu"])
        if (kind := self.device.type) != "cpu" and kind in generators:
            own = generators[kind]
            if isinstance(own, list):  # earlier checkpoints hold one for each of a machine's GPUs
                own = own[self.device.index]
            torch.get_device_module(kind).set_rng_state(own, self.device)
