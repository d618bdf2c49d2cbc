"""What the callbacks of all frameworks do alike."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist

from torchdrop.engine.handle import Handle
from torchdrop.engine.patching.randomness import world_size


def named_metrics(handle: Handle) -> dict[str, float]:
    return {f"torchdrop/{name}": value for name, value in handle.metrics.items()}


def states_of_all_ranks(handle: Handle) -> list[dict[str, Any]]:
    """Each rank keeps running means of its own batches. All ranks must call this together."""
    own = handle.state_dict()
    states = [own] * world_size()
    if len(states) > 1:
        dist.all_gather_object(states, own)
    return states


def load_own_state(handle: Handle, states: list[dict[str, Any]]) -> None:
    rank = dist.get_rank() if world_size() > 1 else 0
    handle.load_state_dict(states[rank % len(states)])
