"""The processes that a launcher started for one run. The first of them writes the run folder."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from torchdrop import private_names
from torchdrop.errors import TorchdropError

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
    if count() == 1:
        return value
    import torch.distributed as dist

    values = [value]
    dist.broadcast_object_list(values, src=0)
    return values[0]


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

    private_names.ACCELERATE_STATE.require(PartialState)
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
        PartialState._reset_state()


@contextmanager
def fail_together() -> Iterator[None]:
    """Wait for all processes after the block. If one raised a ``TorchdropError``, all raise it."""
    if count() == 1:
        yield
        return
    import torch.distributed as dist

    own = None
    try:
        yield
    except TorchdropError as error:
        own = str(error)
    messages: list[str | None] = [None] * count()
    dist.all_gather_object(messages, own)
    if message := next(filter(None, messages), None):
        raise (TorchdropError if is_writer() else EchoedError)(message)
