"""Whose code a module runs, and whether the shortcuts are proved for it.

A shortcut computes less for the same result: DropPath's skipped rows, and the modules that passes
share. It is exact only for code that keeps no state and treats each row alone. No trial can show
that for unknown code, so ``tests/engine/test_proved_classes.py`` shows it for each class in
``proved_classes.txt``.
"""

from __future__ import annotations

from functools import cache, partial
from inspect import isroutine
from pathlib import Path

from torch import nn

_LIBRARIES = frozenset(
    """builtins abc typing torch torchdrop transformers timm torchvision peft accelerate trl
    huggingface_hub sentence_transformers torch_geometric lightning pytorch_lightning
    lightning_fabric""".split()  # noqa: SIM905
)


@cache
def proved_classes() -> frozenset[tuple[str, str]]:
    """The source file and the name of each class for which the shortcuts are proved."""
    lines = Path(__file__).with_name("proved_classes.txt").read_text("utf-8").splitlines()
    return frozenset((at, name) for at, *names in map(str.split, lines) for name in names)


def package_of(thing: object) -> str:
    """The top-level package that defines a class or a function."""
    return (getattr(thing, "__module__", None) or "builtins").partition(".")[0]


@cache
def own_classes(cls: type) -> tuple[type, ...]:
    """The class and those of its bases that come from no library that torchdrop is tested on."""
    return tuple(base for base in cls.__mro__ if package_of(base) not in _LIBRARIES)


def is_own_code(module: nn.Module) -> bool:
    """Whether the module's class is the user's own, so that nothing about it is known."""
    return bool(own_classes(type(module)))  # type: ignore[arg-type]


def has_proved_class(module: nn.Module) -> bool:
    return (type(module).__module__, type(module).__name__) in proved_classes()


def is_proved(module: nn.Module) -> bool:
    """Whether the class is proved, and the module holds none of the user's functions."""
    held = (v.func if isinstance(v, partial) else v for v in vars(module).values())
    functions = (package_of(value) for value in held if isroutine(value))
    return has_proved_class(module) and _LIBRARIES.issuperset(functions)
