"""Specs: methods written as text, such as ``unidrop+moredrop:p=0.3,alpha=1``.

``Spec.read`` is the one parser. ``parse`` builds methods from its result, and a comparison takes
its sweeps from it.
"""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from itertools import product
from typing import Any

from torchdrop.engine.method.noise import Noise
from torchdrop.engine.method.objective import Default, NoNoise, Objective
from torchdrop.engine.method.rates import Schedule
from torchdrop.errors import TorchdropError, suggest
from torchdrop.plugins import load_entry_points

Method = Noise | Objective
_WORDS = {"true": True, "false": False, "none": None}
_PATTERN_PARAMETERS = ("target", "exclude")
_EXAMPLE = "A spec looks like 'unidrop+moredrop:p=0.3,alpha=1'."


def parse(spec: str) -> list[Method]:
    """Build the methods that a spec names.

    >>> td.parse("unidrop+moredrop:p=0.3,alpha=1")

    Args:
        spec: Methods joined by ``+``. A method's name is its class name in lower case. ``none``
            turns all noise off, and ``default`` leaves the model as it is. A list or a schedule
            goes in brackets: ``p=[0:0.1,0.2:0]``. Text that holds ``+``, ``,`` or ``/`` is quoted.

    Returns:
        The noises and objectives, in the order in which they are written.

    Raises:
        TorchdropError: If a name, parameter or value is wrong. It lists each faulty method.
    """
    return Spec.read(spec).methods()


@cache
def built_in_methods() -> dict[str, type]:
    """Return torchdrop's public noises and objectives, by their names in a spec."""
    package = import_module("torchdrop")
    public = (getattr(package, name) for name in package.__all__ if name[0].isupper())
    return {
        cls.__name__.lower(): cls
        for cls in public
        if issubclass(cls, Noise | Objective) and cls not in (Noise, Objective)
    }


@dataclass(frozen=True)
class Argument:
    """One ``name=value`` of a spec. A sweep, ``name=0.1/0.3``, has several values."""

    name: str
    values: tuple[str, ...]
    """The values as they were written. A missing value is an empty string."""

    def __str__(self) -> str:
        written = "/".join(self.values)
        return f"{self.name}={written}" if written else self.name

    def value(self) -> Any:
        """Return the one value as a Python object."""
        if len(self.values) > 1:
            raise _sweep_error("/".join(self.values))
        read = _read_patterns if self.name in _PATTERN_PARAMETERS else _read_value
        return read(self.values[0])

    def number(self) -> float | None:
        """Return the value if it is one finite number, and otherwise None."""
        if self.name in _PATTERN_PARAMETERS or len(self.values) > 1:
            return None
        try:
            number = float(self.values[0])
        except ValueError:
            return None
        return number if math.isfinite(number) else None


@dataclass(frozen=True)
class Term:
    """One method of a spec, as written: ``moredrop:p=0.3,alpha=1``."""

    name: str
    arguments: tuple[Argument, ...]

    def __str__(self) -> str:
        written = ",".join(map(str, self.arguments))
        return f"{self.name}:{written}" if written else self.name

    def expand(self) -> list[Term]:
        """Return a term for each combination of the swept values."""
        choices = ([Argument(a.name, (value,)) for value in a.values] for a in self.arguments)
        return [Term(self.name, arguments) for arguments in product(*choices)]

    def method(self) -> Method:
        """Build the noise or objective."""
        name, cls = self.name, _find_class(self.name)
        fields = [field for field in dataclasses.fields(cls) if field.init]
        parameters = [field.name for field in sorted(fields, key=lambda f: bool(f.kw_only))]
        given: dict[str, Any] = {}
        for argument in self.arguments:
            key = argument.name
            if argument.values == ("",):
                raise TorchdropError(f"{name}: {key!r} is not of the form name=value. {_EXAMPLE}")
            if key not in parameters:
                raise TorchdropError(
                    f"{name} has no parameter {key!r}.{suggest(key, parameters)} "
                    f"Its parameters are: {', '.join(parameters) or 'none'}."
                )
            if key in given:
                raise TorchdropError(f"{name}: {key} is given twice. Give it once.")
            given[key] = argument.value()
        for field in fields:
            required = field.default is field.default_factory is dataclasses.MISSING
            if required and field.name not in given:
                raise TorchdropError(f"{name} needs {field.name}, as in '{name}:{field.name}=0.1'.")
        return cls(**given)


@dataclass(frozen=True)
class Spec:
    """A spec split into its methods and their arguments. No name has been looked up yet."""

    terms: tuple[Term, ...]

    @classmethod
    def read(cls, text: str) -> Spec:
        """Split a spec. Raises ``TorchdropError`` for an empty method or an open quote."""
        if not isinstance(text, str) or not all(pieces := _split(text, "+")):
            raise TorchdropError(f"{text!r} lacks the name of a method. {_EXAMPLE}")
        terms = []
        for piece in pieces:
            name, _, written = piece.partition(":")
            pairs = (pair.partition("=") for pair in _split(written, ",") if written)
            arguments = (Argument(key.strip(), tuple(_split(v, "/"))) for key, _, v in pairs)
            terms.append(Term(name.strip(), tuple(arguments)))
        return cls(tuple(terms))

    def __str__(self) -> str:
        return "+".join(map(str, self.terms))

    @property
    def combinations(self) -> int:
        """The number of specs that ``expand`` returns."""
        return math.prod(len(a.values) for term in self.terms for a in term.arguments)

    def expand(self) -> list[Spec]:
        """Return a spec for each combination of the swept values."""
        return [Spec(terms) for terms in product(*(term.expand() for term in self.terms))]

    def methods(self) -> list[Method]:
        """Build the methods. Raises one ``TorchdropError`` that lists each faulty method."""
        methods, problems = [], []
        for term in self.terms:
            try:
                methods.append(term.method())
            except TorchdropError as error:
                problems.append(str(error))
        if problems:
            raise TorchdropError("\n".join(problems))
        return methods


def _find_class(name: str) -> type:
    """Look a name up. The user's own methods come first, so a new built-in one replaces none."""
    plain = re.sub(r"[-_]", "", name.lower())
    known = built_in_methods() | {"none": NoNoise, "default": Default}
    if plain not in known:
        load_entry_points()
    known |= _users_methods()
    cls = known.get(plain) or known.get(name.lower())
    if cls is None:
        raise TorchdropError(
            f"There is no method {name!r}.{suggest(name, known)} "
            f"The methods are: {', '.join(sorted(known))}. "
            "For a method of your own, import its module or pass it as --plugin."
        )
    return cls


def _users_methods() -> dict[str, type]:
    return {
        cls.__name__.lower(): cls
        for base in (Noise, Objective)
        for cls in _subclasses(base)
        if not cls.__module__.startswith("torchdrop.")
    }


def _subclasses(cls: type) -> Iterator[type]:
    subclasses: list[type] = cls.__subclasses__()
    for subclass in subclasses:
        yield subclass
        yield from _subclasses(subclass)


def _split(text: str, separator: str) -> list[str]:
    """Split at a separator that is outside quotes and brackets."""
    pieces, depth, quote = [""], 0, ""
    for i, character in enumerate(text):
        # No method's name starts with a digit, so such a plus is a sign, as in 1e+1.
        is_sign = character == "+" and text[i + 1 : i + 2].isdigit()
        if quote:
            quote = "" if character == quote else quote
        elif character in "'\"":
            quote = character
        elif character in "[]":
            depth += 1 if character == "[" else -1
        elif character == separator and depth == 0 and not is_sign:
            pieces.append("")
            continue
        pieces[-1] += character
    if quote or depth:
        raise TorchdropError(f"{text!r} has an unmatched {'quote' if quote else 'bracket'}.")
    return [piece.strip() for piece in pieces]


def _read_value(text: str) -> Any:
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        return text[1:-1]
    if text.startswith("[") and text.endswith("]"):
        items = [_split(item, ":") for item in _split(text[1:-1], ",") if item]
        if not any(len(item) > 1 for item in items):
            return [_read_value(item) for (item,) in items]
        pairs = [item for item in items if len(item) == 2]
        points = {_read_value(progress): _read_value(rate) for progress, rate in pairs}
        if len(points) != len(items):
            raise TorchdropError(
                f"{text} is no schedule. Write progress:rate once for each point: [0:0.1,0.2:0]."
            )
        return Schedule(points)
    if "/" in text:
        raise _sweep_error(text)
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if re.fullmatch(r"-?\d+", text):
        return int(text)
    try:
        return float(text)
    except ValueError:
        return text


def _read_patterns(text: str) -> Any:
    """Read module paths, which are text even where they look like numbers: ``target=0``."""
    if text.startswith("[") and text.endswith("]"):
        return [_read_patterns(item) for item in _split(text[1:-1], ",")]
    return text if re.fullmatch(r"[\d.]+", text) else _read_value(text)


def _sweep_error(text: str) -> TorchdropError:
    return TorchdropError(
        f"{text!r} holds a '/'. Give one value, or quote it if it is text. "
        "Only `compare` takes a sweep."
    )
