"""The arms of a comparison: specs, their sweeps, and the line of Python that each stands for."""

from __future__ import annotations

import hashlib
import math
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import product

import torchdrop as td
from torchdrop.errors import TorchdropError
from torchdrop.spec import split

ALWAYS = ("default", "none")
_MOST_ARMS = 1000


def _pieces(spec: str) -> Iterator[tuple[str, list[tuple[str, str]]]]:
    """Each method's name, with its arguments as they were written."""
    for piece in split(spec, "+"):
        name, _, arguments = piece.partition(":")
        pairs = (argument.partition("=") for argument in split(arguments, ",") if arguments)
        yield name.strip(), [(key.strip(), value.strip()) for key, _, value in pairs]


def _written(name: str, arguments: Iterable[tuple[str, str]]) -> str:
    text = ",".join(f"{key}={value}" if value else key for key, value in arguments)
    return f"{name}:{text}" if text else name


def expand(spec: str) -> list[str]:
    """Every combination of a sweep such as ``moredrop:p=0.1/0.3,alpha=0.5/1``."""
    pieces = [(name, [(k, split(v, "/")) for k, v in args]) for name, args in _pieces(spec)]
    count = math.prod(len(values) for _, arguments in pieces for _, values in arguments)
    if count > _MOST_ARMS:
        raise TorchdropError(
            f"{spec!r} sweeps {count:,} settings, and the limit is {_MOST_ARMS:,}. Sweep fewer."
        )
    choices = [
        [_written(name, pairs) for pairs in product(*([(k, v) for v in vs] for k, vs in arguments))]
        for name, arguments in pieces
    ]
    return ["+".join(methods) for methods in product(*choices)]


def find(spec: str, arms: Iterable[str]) -> str | None:
    """The arm that means the same as ``spec``, however either is spelt."""
    wanted = _meaning(spec)
    return next((arm for arm in arms if _meaning(arm) == wanted), None)


def _meaning(spec: str) -> Counter[str]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", td.TorchdropWarning)  # applying it warns again
        return Counter(re.sub(r"(\d)\.0\b", r"\1", repr(method)) for method in td.parse(spec))


def gather(specs: Iterable[str]) -> list[str]:
    """``default``, ``none`` and each setting of the specs, once each. All are checked."""
    arms: dict[frozenset[tuple[str, int]], str] = {}
    problems = []
    for arm in (arm for spec in (*ALWAYS, *specs) for arm in expand(spec)):
        try:
            arms.setdefault(frozenset(_meaning(arm).items()), arm)
        except TorchdropError as error:
            problems.append(str(error))
    if problems:
        raise TorchdropError("\n".join(dict.fromkeys(problems)))
    return list(arms.values())


def folder_name(arm: str) -> str:
    """Safe on any file system, and different for arms that differ only in what it drops."""
    plain = re.sub(r"[^a-z0-9.+=]+", "_", arm.lower())[:60]
    return plain if plain == arm else f"{plain}-{hashlib.sha256(arm.encode()).hexdigest()[:6]}"


def family(label: str) -> tuple[str, dict[str, float]]:
    """A spec with its numbers blanked, and the numbers. Arms of one family make a sweep."""
    try:
        pieces = list(_pieces(label))
    except TorchdropError:  # a table of scores may name its arms freely
        return label, {}
    uses = Counter(key for _, arguments in pieces for key, _ in arguments)
    values, blanked = {}, []
    for name, arguments in pieces:
        kept = dict(sorted(arguments, key=lambda pair: (pair[0] != "p", pair[0])))
        for key, value in kept.items():
            if key not in ("target", "exclude") and re.fullmatch(r"\d*\.?\d+(e-?\d)?", value):
                values[key if uses[key] == 1 else f"{name}.{key}"], kept[key] = float(value), "*"
        blanked.append(_written(name, kept.items()))
    return ("+".join(blanked), values) if values else (label, {})


def apply_line(label: str) -> str | None:
    """The line to paste. There is none for the untouched model, or for a name that is no spec."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", td.TorchdropWarning)
            methods = td.parse(label)
    except TorchdropError:
        return None
    if methods == td.parse("default"):
        return None
    calls = []
    for method, (_, arguments) in zip(methods, _pieces(label), strict=True):
        name = type(method).__name__
        if getattr(td, name, None) is not type(method):
            return f"td.apply(model, {label!r})".replace("'", '"', 2 * ("'" not in label))
        given = (f"{key}={_python(getattr(method, key))}" for key, _ in arguments)
        calls.append(f"td.{name}({', '.join(given)})")
    return f"td.apply(model, {', '.join(calls)})"


def _python(value: object) -> str:
    return f"td.{value!r}" if isinstance(value, td.Schedule) else repr(value)
