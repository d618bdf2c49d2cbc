"""Catches training that goes around the model's call, or around the loss that it returns."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from torchdrop.engine import torch_internals
from torchdrop.engine.anatomy.parts import Part, named
from torchdrop.engine.anatomy.patterns import is_within
from torchdrop.engine.patching.patch import PatchSwitch, is_in_a_pass
from torchdrop.engine.placement import Placement
from torchdrop.errors import TorchdropError


class BypassHook:
    """A forward pre-hook that refuses a module's call in training, outside a pass of its model.

    A copy does nothing until a copy of its owner arms it. So copying one part of a model, as peft
    does with a head, neither copies the whole nor leaves a hook that raises.
    """

    def __init__(self) -> None:
        self._armed: tuple[nn.Module, PatchSwitch] | None = None

    def __reduce__(self) -> tuple[type[BypassHook], tuple[()]]:
        return BypassHook, ()

    def arm(self, model: nn.Module, switch: PatchSwitch) -> None:
        self._armed = (model, switch)

    def __call__(self, module: nn.Module, _args: object) -> None:
        if self._armed is None:
            return
        model, switch = self._armed
        is_training = switch.active is None and module.training and model.training
        if is_training and is_learning(model) and not is_in_a_pass(module):
            raise TorchdropError(
                f"{type(module).__name__} ran in training outside a call to the "
                f"{type(model).__name__} that torchdrop was applied to, so the method would be "
                "lost. Call model(...) and not model.forward(...) or a part of it, or wrap the "
                "step: loss = handle.loss(lambda: my_loss(model, batch)). To run a part without "
                "the method, use `with handle.dense():`. If another model now holds this module, "
                "as after peft's merge_and_unload or with a shared encoder, apply a method to that "
                "model too, or call handle.remove() first."
            )


def is_learning(model: nn.Module) -> bool:
    """False without gradients, and for a frozen copy such as a teacher or a target network."""
    return torch.is_grad_enabled() and any(p.requires_grad for p in model.parameters())


def _can_hook(part: Part) -> bool:
    # A hook turns this class's fused eval path off, and so changes its output by a rounding.
    fused = any(isinstance(p.module, nn.TransformerEncoderLayer) for p in (part, *part.ancestors()))
    # Callers rightly embed tokens themselves, to pass inputs_embeds.
    return not fused and not named("embed", part.class_name)


def modules_to_hook(placement: Placement) -> list[nn.Module]:
    """A few modules, such that any bypass that loses a method must call one of them."""
    if placement.changes_nothing:
        return []
    view = placement.view
    entrances = [part for child in view.root.children for part in child.called_parts()]
    if placement.sites and not placement.regularizes:
        holders = [site.path for site in placement.sites]
        entrances = [
            part for part in entrances if any(not at or is_within(at, part.path) for at in holders)
        ]
    # One inside each stack too: for deeper entrances, and for a checkpoint recomputed unpatched.
    firsts = {layer.part.parent: layer.part for layer in reversed(view.layers)}
    inner = [
        linear
        for layer in firsts.values()
        if any(is_within(layer.path, part.path) for part in entrances)
        for linear in layer.linears(pointwise=True)[:1]
    ]
    return [part.module for part in dict.fromkeys([*entrances, *inner]) if _can_hook(part)]


def require_backward_through(
    loss: Tensor, outputs: list[Tensor], since: int, objective: object
) -> None:
    """Refuse a backward pass that reaches a step's outputs, but not by way of its loss."""
    reached: list[bool] = []

    def check() -> None:
        if not reached and torch_internals.backward_is_training():
            raise TorchdropError(
                "The loss being back-propagated was computed outside the model, so "
                f"{type(objective).__name__} would be lost. Back-propagate the `.loss` that the "
                "model returns. For another loss, pass it to td.apply(..., loss_fn=), or use "
                "handle.loss(...)."
            )

    torch_internals.on_backward([loss], lambda: reached.append(True))
    torch_internals.on_backward(outputs, check, since)
