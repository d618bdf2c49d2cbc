"""What a model is made of, found by structure, names and code, never by its class."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from torch import nn

from torchdrop.engine.anatomy.attention import Attention, find_attentions
from torchdrop.engine.anatomy.ends import find_head
from torchdrop.engine.anatomy.layers import Layer, find_layers
from torchdrop.engine.anatomy.own_noise import OwnNoise
from torchdrop.engine.anatomy.parts import Part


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

    @cached_property
    def is_time_first(self) -> bool:
        """Whether sequences run along the first axis, as by default in torch's own layers."""
        flags = [vars(part.module).get("batch_first") for part in self.root.walk()]
        return False in flags and True not in flags and self.config("model_type") is None

    @cached_property
    def own(self) -> OwnNoise:
        return OwnNoise(self.root)

    @cached_property
    def head(self) -> Part | None:
        """The last linear layer: as a pass showed it, or else as the structure suggests."""
        if self._head_path in self.parts:
            return self.parts[self._head_path]
        return find_head(self.root, self.layers)

    @cached_property
    def task_model(self) -> nn.Module:
        """The model itself, or the one inside a peft wrapper."""
        unwrap = getattr(self.model, "get_base_model", None)
        return unwrap() if callable(unwrap) else self.model

    def config(self, name: str, default: Any = None) -> Any:
        """A field of the model's Hugging Face config, if it has one."""
        config = getattr(self.task_model, "config", None)
        value = getattr(config, name, None)
        if value is None:
            value = getattr(getattr(config, "text_config", None), name, None)
        return default if value is None else value

    @cached_property
    def generates(self) -> bool:
        can_generate = getattr(self.task_model, "can_generate", None)
        return callable(can_generate) and bool(can_generate())
