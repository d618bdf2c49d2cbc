"""The arms of a comparison. An arm is one spec without a sweep, trained once for each seed."""

from __future__ import annotations

import hashlib
import json
import re
import warnings
from collections import Counter
from collections.abc import Iterable

import torchdrop as td
from torchdrop.errors import TorchdropError, TorchdropWarning
from torchdrop.spec import Argument, Method, Spec, Term, built_in_methods

ALWAYS = ("default", "none")
_MOST_ARMS = 1000


def expand(spec: str) -> list[str]:
    """Return an arm for each combination of a sweep such as ``moredrop:p=0.1/0.3,alpha=0.5/1``."""
    sweep = Spec.read(spec)
    if sweep.combinations > _MOST_ARMS:
        raise TorchdropError(
            f"{spec!r} sweeps {sweep.combinations:,} settings, and the limit is {_MOST_ARMS:,}. "
            "Sweep fewer."
        )
    return list(map(str, sweep.expand()))


def find(spec: str, arms: Iterable[str]) -> str | None:
    """Return the arm that has the same methods as ``spec``, however either is spelt."""
    wanted = _methods(spec)
    return next((arm for arm in arms if _are_same(_methods(arm), wanted)), None)


def gather(specs: Iterable[str]) -> list[str]:
    """Return ``default``, ``none`` and the arms of the specs, without repeats.

    Raises:
        TorchdropError: If a spec is wrong. It lists every mistake.
    """
    arms: dict[str, list[Method]] = {}
    problems = []
    for arm in (arm for spec in (*ALWAYS, *specs) for arm in expand(spec)):
        try:
            methods = _methods(arm)
        except TorchdropError as error:
            problems.append(str(error))
            continue
        if not any(_are_same(methods, other) for other in arms.values()):
            arms[arm] = methods
    if problems:
        raise TorchdropError("\n".join(dict.fromkeys(problems)))
    return list(arms)


def _methods(spec: str) -> list[Method]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", TorchdropWarning)  # applying it warns again
        return Spec.read(spec).methods()


def _are_same(first: list[Method], second: list[Method]) -> bool:
    """Whether two lists hold equal methods, in any order. A user's method may be unhashable."""
    return len(first) == len(second) and all(first.count(m) == second.count(m) for m in first)


def folder_name(arm: str) -> str:
    """Return a name that is safe on any file system, and different for each arm."""
    plain = re.sub(r"[^a-z0-9.+=]+", "_", arm.lower())[:60]
    return plain if plain == arm else f"{plain}-{hashlib.sha256(arm.encode()).hexdigest()[:6]}"


def family(label: str) -> tuple[str, dict[str, float]]:
    """Return an arm's family, which is its spec with ``*`` for each number, and the numbers.

    The arms of one family make a sweep.
    """
    try:
        terms = Spec.read(label).terms
    except TorchdropError:  # a table of scores may name its arms freely
        return label, {}
    uses = Counter(argument.name for term in terms for argument in term.arguments)
    numbers, blanked = {}, []
    for term in terms:
        arguments = sorted(term.arguments, key=lambda a: (a.name != "p", a.name))
        for i, argument in enumerate(arguments):
            if (number := argument.number()) is not None:
                key = argument.name
                numbers[key if uses[key] == 1 else f"{term.name}.{key}"] = number
                arguments[i] = Argument(key, ("*",))
        blanked.append(Term(term.name, tuple(arguments)))
    return (str(Spec(tuple(blanked))), numbers) if numbers else (label, {})


def apply_line(label: str, is_spec: bool = False) -> str | None:
    """Return the line of Python that applies an arm, or None for ``default`` or a free name.

    Args:
        is_spec: Whether ``label`` is known to be a spec. It then gets its line even if it names
            a user's method that is not imported now.
    """
    by_spec = f"td.apply(model, {json.dumps(label, ensure_ascii=False)})"
    try:
        methods = _methods(label)
    except TorchdropError:
        return by_spec if is_spec else None
    if methods == _methods("default"):
        return None
    if not {type(method) for method in methods} <= set(built_in_methods().values()):
        return by_spec
    calls = []
    for method, term in zip(methods, Spec.read(label).terms, strict=True):
        given = (f"{a.name}={_as_python(getattr(method, a.name))}" for a in term.arguments)
        calls.append(f"td.{type(method).__name__}({', '.join(given)})")
    return f"td.apply(model, {', '.join(calls)})"


def _as_python(value: object) -> str:
    return f"td.{value!r}" if isinstance(value, td.Schedule) else repr(value)
