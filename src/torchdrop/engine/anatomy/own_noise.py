"""The noise that a model brings with it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Any

from torch import nn

from torchdrop.engine.anatomy.code import code_of
from torchdrop.engine.anatomy.parts import Part, named
from torchdrop.engine.torch_internals import DropoutModule, buffers_of, parameters_of

_RATE = r"drop|mask_\w*prob|jitter"
_STRUCTURAL = r"layer_?drop|path|block|connect|patch|token|jitter|mask|depth|\dd$|feature"
_DRAWS = r"\b(bernoulli|rand|normal_|uniform_)"
MASK_DRAWS = frozenset({"bernoulli", "bernoulli_", "Bernoulli", "rand", "rand_like", "uniform_"})
_NOISE_CLASS = r"drop|stochastic|noise|rrelu|masking"


class Meaning(Enum):
    """What an attribute that is named like a rate turned out to hold."""

    DROP = "the probability of dropping"
    KEEP = "the probability of keeping"
    NO_RATE = "a number that has nothing to do with noise"
    UNKNOWN = "something that no value turns off"

    def stored(self, rate: float, before: float) -> float:
        """The value that makes the module drop at this rate, or else the one that it had."""
        return rate if self is Meaning.DROP else 1 - rate if self is Meaning.KEEP else before


@dataclass(eq=False)
class RateAttribute:
    """A rate of the model's own noise that it reads as it runs, such as ``nn.Dropout.p``.

    Attributes:
        part: The module that reads it.
        owner: What holds it: that module, or its config.
        name: The attribute's name on ``owner``.
        elementwise: Whether it is the rate of ordinary, element-wise dropout.
    """

    part: Part
    path: str
    owner: Any
    name: str
    elementwise: bool
    meaning: Meaning = Meaning.DROP

    @property
    def value(self) -> float:
        return float(vars(self.owner)[self.name])

    @property
    def is_layer_drop(self) -> bool:
        return named("layer_?drop", self.name)


def _is_rate(value: object) -> bool:
    return (isinstance(value, float) and 0 <= value <= 1) or (type(value) is int and value == 0)


def is_plain_dropout(module: nn.Module) -> bool:
    return type(module).forward is nn.Dropout.forward


def _rate_attributes(part: Part) -> Iterator[RateAttribute]:
    module = part.module
    is_noise = not part.children and named(_NOISE_CLASS, part.class_name)
    if isinstance(module, nn.RNNBase) and module.num_layers == 1:
        return  # torch drops between layers only
    if (is_noise or isinstance(module, DropoutModule)) and _is_rate(vars(module).get("p")):
        elementwise = isinstance(module, nn.Dropout) or (
            named("dropout", part.class_name) and not named(_STRUCTURAL, part.class_name)
        )
        yield RateAttribute(part, part.path, module, "p", elementwise)
    config, names = vars(module).get("config"), code_of(module).names
    for prefix, owner in (("", module), ("config.", config)):
        for key, value in getattr(owner, "__dict__", {}).items():
            copied = bool(prefix) and key in vars(module)
            if _is_rate(value) and key in names and not copied and named(_RATE, key):
                structural = named(_STRUCTURAL, f"{key} {part.class_name if is_noise else ''}")
                yield RateAttribute(part, part.path_to(prefix + key), owner, key, not structural)


def possible_rates(part: Part) -> list[RateAttribute]:
    """The numbers from 0 to 1 that a module's code reads, whatever their names."""
    names, own = code_of(part.module).names, vars(part.module)
    holders = {f"{name}.": value for name, value in own.items() if name in names} | {
        "": part.module
    }
    return [
        RateAttribute(part, part.path_to(prefix + name), owner, name, True, Meaning.NO_RATE)
        for prefix, owner in holders.items()
        for name, value in getattr(owner, "__dict__", {}).items()
        if name in names and type(value) is float and 0 <= value <= 1
    ]


def _is_placeholder(part: Part) -> bool:
    """Whether this is the ``nn.Identity`` that a model builds in place of dropout at rate 0."""
    if type(part.module) is not nn.Identity or part.parent is None:
        return False
    name = part.parent.name if isinstance(part.parent.module, nn.ModuleDict) else part.name
    return named("drop", name) and not named(_STRUCTURAL, name)


def _reads_a_rate(part: Part, readers: set[Part]) -> bool:
    of_child = "p" in code_of(part.module).names and not readers.isdisjoint(part.children)
    return of_child or part in readers


class OwnNoise:
    """Everything in a model that is, or may be, random in training."""

    def __init__(self, root: Part) -> None:
        parts = list(root.walk())
        found = [rate for part in parts for rate in _rate_attributes(part)]
        self.rates = list({(id(rate.owner), rate.name): rate for rate in found}.values())
        self.layer_drops = [rate for rate in self.rates if rate.is_layer_drop]
        self.draws_when_off = bool(self.layer_drops)
        """Whether it draws random numbers at a rate of 0 too, as a model's own layer drop does."""
        self.dropouts = [part for part in parts if is_plain_dropout(part.module)]
        self.placeholders = [part for part in parts if _is_placeholder(part)]
        self.functional = [
            part
            for part in parts
            if code_of(part.module).dropping_methods and not isinstance(part.module, DropoutModule)
        ]
        """The modules whose code calls ``F.dropout`` or a function like it."""
        readers = {rate.part for rate in found}
        self.hard_coded = [
            part
            for part in self.functional
            if code_of(part.module).has_literal_rate or not _reads_a_rate(part, readers)
        ]
        """Those among them whose rate is no attribute that could be set."""
        self.hard_coded_elementwise = [p for p in self.hard_coded if code_of(p.module).elementwise]
        self.observed_methods: dict[nn.Module, tuple[str, ...]] = {}
        """For each module that ``add_observed`` added, the methods in which it drops."""
        self.stateless = [
            part
            for part in parts
            if part.parent
            and not (part.children or parameters_of(part.module) or buffers_of(part.module))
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
        self.running_norms = [
            part.module for part in parts if buffers_of(part.module).get("running_mean") is not None
        ]

    def add_observed(self, part: Part, methods: tuple[str, ...], elementwise: bool) -> None:
        """Add a functional dropout that a real pass called, and that the bytecode did not show."""
        self.observed_methods[part.module] = methods
        for parts in (self.functional, self.hard_coded, self.readers):
            if part not in parts:
                parts.append(part)
        if elementwise:
            self.hard_coded_elementwise.append(part)

    def add_rate(self, rate: RateAttribute) -> None:
        """Add an attribute that a dry run has shown to be the rate of a hand-made dropout."""
        self.rates.append(rate)
        if rate.part not in self.readers:
            self.readers.append(rate.part)

    @property
    def is_active(self) -> bool:
        """Whether the model, as it stands, has noise of its own."""
        tunable = {rate.part for rate in self.rates}
        return (
            any(rate.value > 0 for rate in self.rates)
            or bool(self.hard_coded)
            or any(part not in tunable and part in self._random for part in self.stateless)
        )
