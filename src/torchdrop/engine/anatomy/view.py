"""A read-only view of a model, found from its structure, names and code."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from torchdrop.engine.anatomy.attention import Attention, as_attention, find_attentions
from torchdrop.engine.anatomy.code import code_of
from torchdrop.engine.anatomy.ends import (
    find_head,
    find_hidden_layers,
    find_patch_embedding,
    find_token_embeddings,
    is_embedder,
)
from torchdrop.engine.anatomy.layers import Layer, find_layers
from torchdrop.engine.anatomy.maps import find_feature_maps
from torchdrop.engine.anatomy.origin import has_proved_class, is_proved
from torchdrop.engine.anatomy.own_noise import OwnNoise, RateAttribute
from torchdrop.engine.anatomy.parts import CONVOLUTIONS, Part
from torchdrop.engine.torch_internals import children_of, fixed_when_compiled, parameters_of

_TORCH_LAYERS = (
    nn.MultiheadAttention,
    nn.TransformerEncoderLayer,
    nn.TransformerDecoderLayer,
    nn.RNNBase,
)
# Code that uses one of these most likely takes the batch first, and transposes it for torch layers.
_TRANSPOSES = {"transpose", "permute", "swapaxes", "movedim", "t", "T", "rearrange", "batch_first"}


def _batch_first_flags(part: Part) -> set[object]:
    return {vars(inner.module).get("batch_first") for inner in part.walk()} - {None}


def _feeds_time_first(part: Part) -> bool | None:
    """Whether it hands its tensors, unturned, to time-first layers. None if it has no such flag."""
    flags = _batch_first_flags(part)
    own = (p.module for p in part.walk() if not type(p.module).__module__.startswith("torch."))
    if flags != {False}:
        return False if flags else None
    return not any(code_of(module).names & _TRANSPOSES for module in own)


def _is_known_time_first(part: Part) -> bool:
    is_fsmt = type(part.module).__module__.endswith(".modeling_fsmt")
    return part.class_name == "XLNetModel" or (is_fsmt and part.class_name.endswith("Layer"))


def _holds_linear_weights(part: Part) -> bool:
    plain = part.features and not part.children and not part.is_convolution
    return bool(plain) or isinstance(part.module, nn.MultiheadAttention)


class ModelView:
    """A read-only view of a model, from which a noise picks its sites.

    Each property is computed once, when it is first read.

    Attributes:
        name: The name of the model's class.
        root: The model itself, as the top of a tree of ``Part`` objects.
        parts: Every part, by its path.
        shortcuts: The argument of that name that ``td.apply`` was given.
    """

    def __init__(
        self, model: nn.Module, head_path: str | None = None, shortcuts: bool | None = None
    ) -> None:
        self._model, self.shortcuts = model, shortcuts
        self.name = type(model).__name__
        self.root = Part.of(model)
        self.parts = {part.path: part for part in self.root.walk()}
        self._head_path = head_path
        self._time_first: dict[Part, bool | None] = {}
        self._children = list(filter(None, map(children_of, model.modules())))
        self._children_seen = list(map(dict, self._children))

    @fixed_when_compiled  # the compiler itself notices another module on the path that it traced
    def is_current(self) -> bool:
        """False once a submodule was swapped, as peft does when it adds adapters."""
        return self._children == self._children_seen

    def why_no_shortcut(self, parts: Iterable[Part]) -> str | None:
        """Why these modules must run in full in every pass, unless a shortcut is allowed."""
        if self.shortcuts is not None:
            return None if self.shortcuts else "shortcuts=False"
        unproved = next((part for part in parts if not is_proved(part.module)), None)
        return f"{unproved.class_name} needs shortcuts=True" if unproved else None

    @cached_property
    def unproved(self) -> list[nn.Module]:
        """The modules that may change their own state, or another's, between two calls."""
        found = (part for part in self.root.walk() if self.why_no_shortcut([part]))
        # A function that wraps a library's leaf has no other module to reach.
        is_default = self.shortcuts is None
        return [
            p.module for p in found if p.children or not (is_default and has_proved_class(p.module))
        ]

    @cached_property
    def is_tested(self) -> bool:
        """Whether every module is of a proved class, so that each pass takes the same path."""
        modules = (part.module for part in self.root.walk())
        return self.shortcuts is not False and all(map(is_proved, modules))

    @cached_property
    def may_fold_images(self) -> bool:
        """Whether unproved layers may fold parts of an image into the batch, as MobileViT's do."""
        inside = (part.module for layer in self.layers for part in layer.part.walk())
        reads_images = any(isinstance(part.module, nn.Conv2d) for part in self.root.walk())
        return reads_images and bool(self.attentions) and not all(map(has_proved_class, inside))

    @cached_property
    def attentions(self) -> list[Attention]:
        """The modules that project their input and take a softmax over keys."""
        return find_attentions(self.root)

    @cached_property
    def layers(self) -> list[Layer]:
        """The repeated residual blocks of a Transformer or a ResNet, in order."""
        return find_layers(self.root, self.attentions)

    def as_attention(self, part: Part) -> Attention:
        """Read any module as attention, as when ``target=`` names one that was not found."""
        return as_attention(part)

    def as_layer(self, part: Part) -> Layer:
        """Read any module as a residual layer without attention."""
        return Layer(part, [])

    @cached_property
    def linear_layers(self) -> list[Part]:
        """The modules that hold a linear layer's weights. ``nn.MultiheadAttention`` is one."""
        found = [part for part in self.root.walk() if _holds_linear_weights(part)]
        return [p for p in found if not (p.parent and _holds_linear_weights(p.parent))]

    @cached_property
    def token_embeddings(self) -> list[Part]:
        """The embedding tables of the input tokens."""
        return find_token_embeddings(self.root)

    @cached_property
    def patch_embedding(self) -> Part | None:
        """The module that transposes an image into patches, or sound into frames."""
        return find_patch_embedding(self.root)

    def feature_maps(
        self, convolutions: tuple[type[nn.Module], ...] = CONVOLUTIONS, *, everywhere: bool = False
    ) -> list[Part]:
        """The modules that output feature maps: in the last two stages, or ``everywhere``."""
        return find_feature_maps(self.root, self.layers, convolutions, everywhere)

    @property
    def lone_layer(self) -> list[Layer]:
        """The model as one layer, for a Transformer block that stands in no stack."""
        return [Layer(self.root, self.attentions)] if self.attentions else []

    def is_time_first(self, part: Part) -> bool:
        """Whether sequences run along the first axis there, as by default in torch's layers."""
        holders = (part, *part.ancestors())
        if any(_is_known_time_first(holder) for holder in holders):
            return True
        inside = [holder for holder in holders if isinstance(holder.module, _TORCH_LAYERS)]
        if inside:
            return _batch_first_flags(inside[0]) == {False}
        # Or else the nearest module that calls such a layer, and has no code to turn its input.
        for holder in holders:
            if not isinstance(holder.module, nn.ModuleList | nn.ModuleDict):
                if holder not in self._time_first:
                    self._time_first[holder] = _feeds_time_first(holder)
                if (found := self._time_first[holder]) is not None:
                    return found
        return False

    @cached_property
    def parameter_holders(self) -> list[nn.Module]:
        return [
            module
            for module in self._model.modules()
            if any(p is not None for p in parameters_of(module).values())
        ]

    @property
    def first_parameter(self) -> Tensor | None:
        holders = self.parameter_holders[:1]
        return next((p for m in holders for p in parameters_of(m).values() if p is not None), None)

    @cached_property
    def own_noise(self) -> OwnNoise:
        return OwnNoise(self.root)

    @property
    def rates(self) -> list[RateAttribute]:
        """The attributes that hold the rates of the model's own noise."""
        return self.own_noise.rates

    @property
    def hard_coded_dropouts(self) -> list[Part]:
        """The modules that call ``F.dropout`` with a rate that no attribute holds."""
        return self.own_noise.hard_coded_elementwise

    @property
    def dropout_placeholders(self) -> list[Part]:
        """The ``nn.Identity`` modules that the model built in place of dropout at rate 0."""
        return self.own_noise.placeholders

    @cached_property
    def head(self) -> Part | None:
        """The last linear layer: as a pass showed it, or else as the structure suggests."""
        if self._head_path in self.parts:
            return self.parts[self._head_path]
        return find_head(self.root, self.layers)

    @cached_property
    def head_width(self) -> int | None:
        return self.head.features[1] if self.head and self.head.features else None

    @cached_property
    def task_model(self) -> nn.Module:
        """The model itself, or the one inside a peft wrapper."""
        unwrap = getattr(self._model, "get_base_model", None)
        return unwrap() if callable(unwrap) else self._model

    @cached_property
    def embedder(self) -> nn.Module | None:
        """The sentence-transformers model: the model itself, or the one that a loss holds."""
        return next((part.module for part in self.root.walk() if is_embedder(part)), None)

    @property
    def is_training(self) -> bool:
        """A sentence-transformers trainer sets the mode of the model, and not that of its loss."""
        return self._model.training and (self.embedder is None or self.embedder.training)

    @cached_property
    def hidden_layers(self) -> list[Part]:
        """The linear, graph and last convolutional layers whose input is another one's output."""
        return find_hidden_layers(self.root)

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
        """Whether the model is a Hugging Face model that can write text."""
        return self._backbone is self.task_model and self._backbone_generates

    @cached_property
    def is_encoder_decoder(self) -> bool:
        """Whether it generates text with a decoder that reads an encoder."""
        return self.generates and bool(self.config("is_encoder_decoder"))

    @cached_property
    def wraps_causal_model(self) -> bool:
        two_stacks = getattr(getattr(self._backbone, "config", None), "is_encoder_decoder", False)
        return self._backbone_generates and not self.generates and not two_stacks

    @property
    def _backbone_generates(self) -> bool:
        can_generate = getattr(self._backbone, "can_generate", None)
        return callable(can_generate) and bool(can_generate())
