"""What a model is made of, found by structure, names and code, never by its class."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from torch import nn

from torchdrop.engine.anatomy.attention import Attention, find_attentions
from torchdrop.engine.anatomy.code import code_of
from torchdrop.engine.anatomy.ends import find_head
from torchdrop.engine.anatomy.layers import Layer, find_layers
from torchdrop.engine.anatomy.own_noise import OwnNoise
from torchdrop.engine.anatomy.parts import Part

_TORCH_LAYERS = (
    nn.MultiheadAttention,
    nn.TransformerEncoderLayer,
    nn.TransformerDecoderLayer,
    nn.RNNBase,
)
# Code that uses one of these most likely takes the batch first, and turns it for torch's layers.
_TURNS = {"transpose", "permute", "swapaxes", "movedim", "t", "T", "rearrange", "batch_first"}


def _batch_first_flags(part: Part) -> set[object]:
    return {vars(inner.module).get("batch_first") for inner in part.walk()} - {None}


class Anatomy:
    """The parts of one model. Each is found once, when first asked for."""

    def __init__(self, model: nn.Module, head_path: str | None = None) -> None:
        self.model = model
        self.name = type(model).__name__
        self.root = Part.of(model)
        self.parts = {part.path: part for part in self.root.walk()}
        self._head_path = head_path
        self._children = [(m._modules, dict(m._modules)) for m in model.modules() if m._modules]

    def is_current(self) -> bool:
        """False once a submodule was swapped, as peft does when it adds adapters."""
        return all(now == then for now, then in self._children)

    @cached_property
    def attentions(self) -> list[Attention]:
        return find_attentions(self.root)

    @cached_property
    def layers(self) -> list[Layer]:
        return find_layers(self.root, self.attentions)

    @property
    def lone_layer(self) -> list[Layer]:
        """The model as one layer, for a Transformer block that stands in no stack."""
        return [Layer(self.root, self.attentions)] if self.attentions else []

    def is_time_first(self, part: Part) -> bool:
        """Whether sequences run along the first axis there, as by default in torch's layers."""
        for holder in (part, *part.ancestors()):
            if isinstance(holder.module, _TORCH_LAYERS):
                return _batch_first_flags(holder) == {False}
        return self._is_time_first_throughout

    @cached_property
    def _is_time_first_throughout(self) -> bool:
        own = (
            p.module for p in self.root.walk() if not type(p.module).__module__.startswith("torch.")
        )
        turns = any(code_of(module).names & _TURNS for module in own)
        return _batch_first_flags(self.root) == {False} and not turns

    @cached_property
    def own(self) -> OwnNoise:
        return OwnNoise(self.root)

    @cached_property
    def head(self) -> Part | None:
        """The last linear layer: as a pass showed it, or else as the structure suggests."""
        if self._head_path in self.parts:
            return self.parts[self._head_path]
        return find_head(self.root, self.layers)

    @property
    def head_width(self) -> int | None:
        return self.head.features[1] if self.head and self.head.features else None

    @cached_property
    def task_model(self) -> nn.Module:
        """The model itself, or the one inside a peft wrapper."""
        unwrap = getattr(self.model, "get_base_model", None)
        return unwrap() if callable(unwrap) else self.model

    @cached_property
    def _backbone(self) -> nn.Module:
        """The outermost Hugging Face model, which a user's own module may wrap."""
        inside = (m for m in self.task_model.modules() if hasattr(m, "can_generate"))
        return next(inside, self.task_model)

    def config(self, name: str, default: Any = None) -> Any:
        """A field of the model's Hugging Face config. Token ids also come from a wrapped one."""
        holder = self._backbone if name.endswith("_token_id") else self.task_model
        config = getattr(holder, "config", None)
        value = getattr(config, name, None)
        if value is None:
            value = getattr(getattr(config, "text_config", None), name, None)
        return default if value is None else value

    @cached_property
    def generates(self) -> bool:
        return self._backbone is self.task_model and self._backbone_generates

    @cached_property
    def wraps_causal_model(self) -> bool:
        two_stacks = getattr(getattr(self._backbone, "config", None), "is_encoder_decoder", False)
        return self._backbone_generates and not self.generates and not two_stacks

    @property
    def _backbone_generates(self) -> bool:
        can_generate = getattr(self._backbone, "can_generate", None)
        return callable(can_generate) and bool(can_generate())
