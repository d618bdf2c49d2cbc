"""The processes that a launcher started for one run. The first of them writes the run folder."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar

from torchdrop.errors import TorchdropError

if TYPE_CHECKING:
    from torch import Tensor, nn

_Value = TypeVar("_Value")


def count() -> int:
    """Return the number of processes in the run."""
    return int(os.environ.get("WORLD_SIZE", "1"))


def rank() -> int:
    return int(os.environ.get("RANK", "0")) if count() > 1 else 0


def is_writer() -> bool:
    """Whether this is the process that reports and writes the run folder."""
    return rank() == 0


def from_writer(value: _Value) -> _Value:
    """Return the writer's ``value`` in every process. All processes must call this together."""
    return gather([value])[0]


def gather(values: list[_Value]) -> list[_Value]:
    """Return all processes' values, the writer's first. All processes must call this together."""
    if count() == 1:
        return values
    from accelerate.utils import gather_object

    return gather_object(values)


def total(value: Tensor) -> Tensor:
    """Return the sum over all processes, without waiting for the device."""
    if count() == 1:
        return value
    from accelerate.utils import reduce

    return reduce(value, "sum")


def copy_buffers_from_writer(model: nn.Module) -> None:
    """Give each process the statistics that will be saved, such as BatchNorm's."""
    if count() > 1:
        from accelerate.utils import broadcast

        broadcast([buffer for buffer in model.buffers() if buffer.is_floating_point()])


class EchoedError(TorchdropError):
    """An error that every process raises, and that the writer reports for them all."""


@contextmanager
def process_group() -> Iterator[None]:
    """Connect the processes for the length of a run."""
    if count() == 1:
        yield
        return
    for name in ("FSDP", "DEEPSPEED"):
        if os.environ.get(f"ACCELERATE_USE_{name}", "").lower() == "true":
            raise TorchdropError(
                f"torchdrop train keeps the whole model on each device, so it cannot use {name}. "
                "Launch it without that option."
            )
    import torch.distributed as dist
    from accelerate import PartialState

    from torchdrop.training.hardware import choose_device

    was_connected = dist.is_initialized()
    try:
        PartialState(cpu=choose_device() == "cpu")
    except ValueError as error:
        raise TorchdropError(
            f"WORLD_SIZE is {count()}, but the other processes cannot be found. Start them with "
            f"torchrun or accelerate launch, or unset it. The cause: {error}"
        ) from None
    yield
    dist.barrier()
    if not was_connected:
        dist.destroy_process_group()
        PartialState._reset_state()  # Accelerate has no public way to forget a closed group


@contextmanager
def fail_together() -> Iterator[None]:
    """Wait for all processes after the block. If one raised a ``TorchdropError``, all raise it."""
    if count() == 1:
        yield
        return
    own = None
    try:
        yield
    except TorchdropError as error:
        own = str(error)
    if message := next(filter(None, gather([own])), None):
        raise (TorchdropError if is_writer() else EchoedError)(message)
