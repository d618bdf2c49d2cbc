"""The module tree, and what kind of thing each module is."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import nn

from torchdrop.engine.anatomy.code import code_of
from torchdrop.engine.anatomy.origin import is_own_code
from torchdrop.engine.torch_internals import HOOKS, parameters_of

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
CONTAINERS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)
# peft's frozen copy of a module that it trains, and torch's weight transforms.
_NEVER_CALLED = ("original_module", "parametrizations")


def named(pattern: str, text: str) -> bool:
    """Whether a regular expression is found in a name, ignoring case."""
    return re.search(pattern, text, re.IGNORECASE) is not None


@dataclass(eq=False, repr=False)
class Part:
    """A module and its place in the model's tree.

    Attributes:
        path: As in ``model.named_modules()``. It is empty for the model itself.
    """

    path: str
    module: nn.Module
    parent: Part | None = None
    children: list[Part] = field(default_factory=list)

    @classmethod
    def of(cls, model: nn.Module) -> Part:
        """The tree of a model. A module that is registered twice appears once."""
        seen = {id(model)}

        def grow(part: Part) -> Part:
            for name, child in part.module.named_children():
                if id(child) not in seen and name not in _NEVER_CALLED:
                    seen.add(id(child))
                    part.children.append(grow(cls(part.path_to(name), child, part)))
            return part

        return grow(cls("", model))

    def path_to(self, name: str) -> str:
        return f"{self.path}.{name}" if self.path else name

    def below(self, ancestor: Part) -> str:
        """The path from an ancestor."""
        return self.path[len(ancestor.path) :].lstrip(".")

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]

    @property
    def class_name(self) -> str:
        return type(self.module).__name__

    def walk(self) -> Iterator[Part]:
        """This part and all parts within it, parents first."""
        yield self
        for child in self.children:
            yield from child.walk()

    def ancestors(self) -> Iterator[Part]:
        """The parts that hold this one, nearest first."""
        if self.parent is not None:
            yield self.parent
            yield from self.parent.ancestors()

    def called_parts(self) -> list[Part]:
        """This part, or its items if it is a list or dict of modules, which is never called."""
        if isinstance(self.module, nn.ModuleList | nn.ModuleDict):
            return [part for child in self.children for part in child.called_parts()]
        return [self]

    def linears(self, *, pointwise: bool = False) -> list[Part]:
        """The linear layers within, an adapter and the layer that it wraps counting as one.

        ``pointwise`` adds 1x1 convolutions, which some Transformers use in their place.
        """
        if self.features and (pointwise or not isinstance(self.module, CONVOLUTIONS)):
            return [self]
        return [found for child in self.children for found in child.linears(pointwise=pointwise)]

    @cached_property
    def features(self) -> tuple[int, int] | None:
        """The input and output width of a linear map, or None for any other module."""
        module = self.module
        if isinstance(module, CONVOLUTIONS):
            pointwise = set(module.kernel_size) == {1}
            return (module.in_channels, module.out_channels) if pointwise else None
        # transformers' Conv1D is a linear layer with other names for its widths.
        for names in (("in_features", "out_features"), ("nx", "nf")):
            first, second = (getattr(module, name, None) for name in names)
            if isinstance(first, int) and isinstance(second, int) and hasattr(module, "weight"):
                return first, second
        return None

    def mentions(self, name: str) -> bool:
        """Whether the code of the module's class uses this attribute, function or string."""
        return name in code_of(self.module).names

    @property
    def hooks(self) -> list[Any]:
        """The module's forward and backward hooks, less torchdrop's own."""
        found = (hook for name in HOOKS for hook in vars(self.module)[name].values())
        return [h for h in found if not getattr(h, "__module__", "").startswith("torchdrop.")]

    @property
    def has_backward_hooks(self) -> bool:
        return any(vars(self.module)[name] for name in HOOKS if "backward" in name)

    @property
    def is_own_code(self) -> bool:
        """Whether the module's class is the user's own, so that nothing about it is known."""
        return is_own_code(self.module)

    @property
    def is_convolution(self) -> bool:
        return isinstance(self.module, CONVOLUTIONS)

    @property
    def is_norm(self) -> bool:
        return any(named(r"norm(?!act)|norm.*\dd", c.__name__) for c in type(self.module).__mro__)

    @property
    def is_map_norm(self) -> bool:
        """Whether this is a norm of the kind that follows a convolution."""
        return named(r"(batch|group|instance)norm", self.class_name)

    @property
    def is_strided(self) -> bool:
        stride = getattr(self.module, "stride", None) if not self.children else None
        steps = stride if isinstance(stride, tuple | list) else [stride]
        return any(isinstance(step, int) and step > 1 for step in steps)

    @cached_property
    def matrices(self) -> int:
        """How many weights of two or more dimensions lie within, embeddings aside."""
        return sum(
            weight.ndim > 1
            for part in self.walk()
            if not isinstance(part.module, nn.Embedding)
            for weight in parameters_of(part.module).values()
            if weight is not None and not nn.parameter.is_lazy(weight)
        )
