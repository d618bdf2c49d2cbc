"""Torch's generators: seeding a pass, and seeing whether one drew from them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn

from torchdrop.engine.patching.masks import draw_seed
from torchdrop.engine.recording import refuse_recording


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def _accelerators(model: nn.Module) -> list[torch.device]:
    devices = dict.fromkeys(parameter.device for parameter in model.parameters())
    return [device for device in devices if device.type not in ("cpu", "meta")]


def states(model: nn.Module) -> list[Tensor]:
    """The state of each generator that the model may draw from."""
    others = [torch.get_device_module(d).get_rng_state(d) for d in _accelerators(model)]
    return [torch.get_rng_state(), *others]


def drew_since(model: nn.Module, before: list[Tensor]) -> bool:
    return not all(map(torch.equal, before, states(model)))


def may_draw_unseen(model: nn.Module) -> bool:
    """cuDNN drops between an RNN's layers with a generator of its own."""
    return any(
        isinstance(module, nn.RNNBase) and module.num_layers > 1 and _accelerators(module)
        for module in model.modules()
    )


@contextmanager
def forked(model: nn.Module) -> Iterator[None]:
    """Leave the generators as they were found."""
    devices = _accelerators(model)
    kind = devices[0].type if devices else "cpu"
    with torch.random.fork_rng(devices, device_type=kind):
        yield


@contextmanager
def seeded(model: nn.Module, seed: int | None) -> Iterator[None]:
    """Run a pass under ``seed``, or a freshly drawn one, plus this process's rank.

    Trainers seed all ranks alike, which would make them all drop the same units.
    """
    refuse_recording(
        "It seeds its passes, so that several processes drop different units, or so that two "
        "passes drop the same. Compile without fullgraph=True, and capture no CUDA graph."
    )
    seed = (draw_seed() if seed is None else seed) + (dist.get_rank() if world_size() > 1 else 0)
    with forked(model):
        torch.default_generator.manual_seed(seed)
        for device in _accelerators(model):
            state = torch.Generator(device).manual_seed(seed).get_state()
            torch.get_device_module(device).set_rng_state(state, device)
        yield
