"""Specs: methods written as text, such as ``unidrop+moredrop:p=0.3,alpha=1``."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator
from typing import Any

import torchdrop
from torchdrop.engine.method.noise import Noise
from torchdrop.engine.method.objective import Default, NoNoise, Objective
from torchdrop.engine.method.rates import Schedule
from torchdrop.errors import TorchdropError, suggest

Method = Noise | Objective
_WORDS = {"true": True, "false": False, "none": None}
_EXAMPLE = "A spec looks like 'unidrop+moredrop:p=0.3,alpha=1'."


def _subclasses(cls: type) -> Iterator[type]:
    subclasses: list[type] = cls.__subclasses__()
    for subclass in subclasses:
        yield subclass
        yield from _subclasses(subclass)


def built_in_methods() -> dict[str, type]:
    public = (getattr(torchdrop, name) for name in torchdrop.__all__ if name[0].isupper())
    return {
        cls.__name__.lower(): cls
        for cls in public
        if issubclass(cls, Noise | Objective) and cls not in (Noise, Objective)
    }


def _known_methods() -> dict[str, type]:
    """Ours, and every subclass that the user has defined. Ours keep their names."""
    theirs = {
        cls.__name__.lower(): cls
        for base in (Noise, Objective)
        for cls in _subclasses(base)
        if not cls.__module__.startswith("torchdrop.")
    }
    return theirs | built_in_methods() | {"none": NoNoise, "default": Default}


def split(text: str, separator: str) -> list[str]:
    """Split at a separator that is outside quotes and brackets."""
    pieces, depth, quote = [""], 0, ""
    for character in text:
        if quote:
            quote = "" if character == quote else quote
        elif character in "'\"":
            quote = character
        elif character in "[]":
            depth += 1 if character == "[" else -1
        elif character == separator and depth == 0:
            pieces.append("")
            continue
        pieces[-1] += character
    if quote or depth:
        raise TorchdropError(f"{text!r} has an unmatched {'quote' if quote else 'bracket'}.")
    return [piece.strip() for piece in pieces]


def _value(text: str) -> Any:
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        return text[1:-1]
    if text.startswith("[") and text.endswith("]"):
        items = [split(item, ":") for item in split(text[1:-1], ",") if item]
        if not any(len(item) > 1 for item in items):
            return [_value(item) for (item,) in items]
        points = {_value(item[0]): _value(item[-1]) for item in items if len(item) == 2}
        if len(points) != len(items):
            raise TorchdropError(
                f"{text} is no schedule. Write progress:rate once for each point: [0:0.1,0.2:0]."
            )
        return Schedule(points)
    if "/" in text:
        raise TorchdropError(
            f"{text!r} holds a '/'. Give one value, or quote it if it is text. "
            "Only `compare` takes a sweep."
        )
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if re.fullmatch(r"-?\d+", text):
        return int(text)
    try:
        return float(text)
    except ValueError:
        return text


def _patterns(text: str) -> Any:
    """A module's path is text even where it looks like a number, as in ``target=0``."""
    if text.startswith("[") and text.endswith("]"):
        return [_patterns(item) for item in split(text[1:-1], ",")]
    return text if re.fullmatch(r"[\d.]+", text) else _value(text)


def _method(text: str) -> Method:
    name, _, arguments = (piece.strip() for piece in text.partition(":"))
    known = _known_methods()
    cls = known.get(re.sub(r"[-_]", "", name.lower())) or known.get(name.lower())
    if cls is None:
        raise TorchdropError(
            f"There is no method {name!r}.{suggest(name, known)} "
            f"The methods are: {', '.join(sorted(known))}."
        )
    fields = sorted((f for f in dataclasses.fields(cls) if f.init), key=lambda f: bool(f.kw_only))
    names = [field.name for field in fields]
    settings: dict[str, Any] = {}
    for argument in split(arguments, ",") if arguments else []:
        key, equals, value = (piece.strip() for piece in argument.partition("="))
        if not equals or not value:
            raise TorchdropError(f"{name}: {argument!r} is not of the form name=value. {_EXAMPLE}")
        if key not in names:
            raise TorchdropError(
                f"{name} has no parameter {key!r}.{suggest(key, names)} "
                f"Its parameters are: {', '.join(names) or 'none'}."
            )
        if key in settings:
            raise TorchdropError(f"{name}: {key} is given twice. Give it once.")
        settings[key] = _patterns(value) if key in ("target", "exclude") else _value(value)
    for field in fields:
        required = field.default is field.default_factory is dataclasses.MISSING
        if required and field.name not in settings:
            raise TorchdropError(f"{name} needs {field.name}, as in '{name}:{field.name}=0.1'.")
    return cls(**settings)


def parse(spec: str) -> list[Method]:
    """The methods of a spec.

    >>> td.parse("unidrop+moredrop:p=0.3,alpha=1")

    A name is the class name in lower case. ``none`` turns all noise off, and ``default`` leaves
    the model as it is. A list or a schedule goes in brackets: ``p=[0:0.1,0.2:0]``. A value that
    holds ``+``, ``,`` or ``/`` is quoted.
    """
    if not isinstance(spec, str) or not all(split(spec, "+")):
        raise TorchdropError(f"{spec!r} lacks the name of a method. {_EXAMPLE}")
    methods, problems = [], []
    for piece in split(spec, "+"):
        try:
            methods.append(_method(piece))
        except TorchdropError as error:
            problems.append(str(error))
    if problems:
        raise TorchdropError("\n".join(problems))
    return methods
