"""The noise that a model brings with it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.nn.modules.dropout import _DropoutNd

from torchdrop.engine.anatomy.code import code_of
from torchdrop.engine.anatomy.parts import Part, named

_RATE = r"drop|mask_\w*prob|jitter"
_STRUCTURAL = r"layer_?drop|path|block|connect|patch|token|jitter|mask|depth|\dd$|feature"
_DRAWS = r"\b(bernoulli|rand|normal_|uniform_)"
_NOISE_CLASS = r"drop|stochastic|noise|rrelu|masking"


@dataclass(frozen=True)
class Knob:
    """A rate that the model reads as it runs: ``store[key]``."""

    part: Part
    path: str
    store: dict[str, Any]
    key: str
    elementwise: bool

    @property
    def value(self) -> float:
        return float(self.store[self.key])


def _is_rate(value: object) -> bool:
    return (isinstance(value, float) and 0 <= value <= 1) or (type(value) is int and value == 0)


def is_plain_dropout(module: nn.Module) -> bool:
    return type(module).forward is nn.Dropout.forward


def _knobs(part: Part) -> Iterator[Knob]:
    module = part.module
    is_noise = not part.children and named(_NOISE_CLASS, part.class_name)
    if isinstance(module, nn.RNNBase) and module.num_layers == 1:
        return  # torch drops between layers only
    if (is_noise or isinstance(module, _DropoutNd)) and _is_rate(vars(module).get("p")):
        elementwise = isinstance(module, nn.Dropout) or (
            named("dropout", part.class_name) and not named(_STRUCTURAL, part.class_name)
        )
        yield Knob(part, part.path, vars(module), "p", elementwise)
    config, names = vars(module).get("config"), code_of(module).names
    for prefix, store in (("", vars(module)), ("config.", getattr(config, "__dict__", {}))):
        for key, value in store.items():
            copied = bool(prefix) and key in vars(module)
            if _is_rate(value) and key in names and not copied and named(_RATE, key):
                structural = named(_STRUCTURAL, f"{key} {part.class_name if is_noise else ''}")
                yield Knob(part, part.path_to(prefix + key), store, key, not structural)


def _is_placeholder(part: Part) -> bool:
    """Whether this is the ``nn.Identity`` that a model builds in place of dropout at rate 0."""
    if type(part.module) is not nn.Identity or part.parent is None:
        return False
    name = part.parent.name if isinstance(part.parent.module, nn.ModuleDict) else part.name
    return named("drop", name) and not named(_STRUCTURAL, name)


def _reads_a_knob(part: Part, readers: set[Part]) -> bool:
    of_child = "p" in code_of(part.module).names and not readers.isdisjoint(part.children)
    return of_child or part in readers


class OwnNoise:
    """Everything in a model that is, or may be, random in training."""

    def __init__(self, root: Part) -> None:
        parts = list(root.walk())
        found = [knob for part in parts for knob in _knobs(part)]
        self.knobs = list({(id(knob.store), knob.key): knob for knob in found}.values())
        self.layer_drops = [knob for knob in self.knobs if named("layer_?drop", knob.key)]
        self.dropouts = [part for part in parts if is_plain_dropout(part.module)]
        self.placeholders = [part for part in parts if _is_placeholder(part)]
        self.functional = [
            part
            for part in parts
            if code_of(part.module).dropping_methods and not isinstance(part.module, _DropoutNd)
        ]
        """The modules whose code calls ``F.dropout`` or one of its kin."""
        readers = {knob.part for knob in found}
        self.hard_coded = [
            part
            for part in self.functional
            if code_of(part.module).has_literal_rate or not _reads_a_knob(part, readers)
        ]
        """Those among them whose rate is no attribute that could be set."""
        self.stateless = [
            part
            for part in parts
            if part.parent
            and not (part.children or part.module._parameters or part.module._buffers)
            and (part in readers or "training" in code_of(part.module).names)
        ]
        """Leaves for which training mode can only mean noise, such as a drop path."""
        self.readers = [
            part
            for part in dict.fromkeys([*readers, *self.functional, *self.stateless])
            if not part.is_norm
        ]
        """The modules that must be in training mode for the model's own noise to act."""
        self._random = {
            p
            for p in self.stateless
            if named(_NOISE_CLASS, p.class_name) or named(_DRAWS, " ".join(code_of(p.module).names))
        }
        self.statistics = [
            part.module for part in parts if part.module._buffers.get("running_mean") is not None
        ]

    @property
    def is_active(self) -> bool:
        """Whether the model, as it stands, has noise of its own."""
        tunable = {knob.part for knob in self.knobs}
        return (
            any(knob.value > 0 for knob in self.knobs)
            or bool(self.hard_coded)
            or any(part not in tunable and part in self._random for part in self.stateless)
        )
