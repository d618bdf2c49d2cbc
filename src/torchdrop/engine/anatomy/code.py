"""What a module class's own code does, read from its bytecode.

The module tree cannot show a call to ``F.dropout``, a softmax or a residual sum. Bytecode can,
needs no example input, and is there for classes typed into a notebook too.
"""

from __future__ import annotations

import dis
import inspect
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from types import CodeType, FunctionType

from torch import nn

DROPOUT_NAMES = frozenset(
    {"dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout"}
)
MULTI_HEAD = "multi_head_attention_forward"
_SDPA = "scaled_dot_product_attention"


@dataclass(frozen=True)
class Code:
    names: frozenset[str]
    """Attributes, globals and strings that the methods, and the helpers they call, mention."""
    dropping_methods: tuple[str, ...]
    """The methods that call a functional dropout, themselves or through a helper."""
    elementwise: bool
    """Whether one of those calls is to element-wise dropout."""
    has_literal_rate: bool
    """Whether the code that makes such a call holds a number between 0 and 1."""
    adds: bool

    @property
    def attends(self) -> bool:
        return not self.names.isdisjoint({"softmax", "Softmax", _SDPA, MULTI_HEAD})


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _with_helpers(function: FunctionType, seen: set[FunctionType]) -> Iterator[CodeType]:
    """A function's code, and that of the functions of its own file that it names."""
    seen.add(function)
    for code in _nested(function.__code__):
        yield code
        for name in code.co_names:
            helper = function.__globals__.get(name)
            if not isinstance(helper, FunctionType):
                continue
            helper = inspect.unwrap(helper)
            ours = getattr(helper, "__globals__", None) is function.__globals__
            if ours and helper not in seen:
                yield from _with_helpers(helper, seen)


def _strings(constants: tuple[object, ...]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, tuple):
            yield from _strings(constant)
        elif isinstance(constant, str) and constant.isidentifier():
            yield constant


@cache
def _read(code: CodeType) -> tuple[frozenset[str], frozenset[str], bool]:
    """The names in some code, the functional dropouts that it calls, and whether it adds."""
    names = frozenset((*code.co_names, *_strings(code.co_consts)))
    calls = {"dropout"} if {_SDPA, "dropout_p"} <= names else set()
    adds = not names.isdisjoint({"add", "add_", "addcmul"})
    for before, op in pairwise(dis.get_instructions(code)):
        adds = adds or (op.opname == "BINARY_OP" and op.argrepr in ("+", "+="))
        if op.opname in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD") and op.argval in DROPOUT_NAMES:
            # Tells F.dropout and nn.functional.dropout from self.dropout.
            on_library = before.opname == "LOAD_GLOBAL" or before.argval == "functional"
            if op.opname == "LOAD_GLOBAL" or on_library:
                calls.add(op.argval)
    return names, frozenset(calls), adds


def _methods(cls: type) -> Iterator[tuple[str, FunctionType]]:
    """The methods that can run in a pass, from each base class that has a ``forward``."""
    for base in cls.__mro__:
        framework = base.__name__ in ("LightningModule", "PeftModel") or base is nn.Module
        if framework or (base is not cls and "forward" not in vars(base)):
            continue
        for name, member in vars(base).items():
            if isinstance(member, FunctionType) and not name.startswith(("__", "_init", "extra_")):
                method = inspect.unwrap(member)
                if isinstance(method, FunctionType):
                    yield name, method


@cache
def _code_of(cls: type) -> Code:
    names: set[str] = set()
    dropping: dict[str, None] = {}
    elementwise = literal = adds = False
    for name, method in _methods(cls):
        for code in _with_helpers(method, set()):
            mentioned, calls, has_sum = _read(code)
            names |= mentioned
            adds = adds or has_sum
            elementwise = elementwise or "dropout" in calls
            if calls:
                dropping[name] = None
                literal = literal or any(type(c) is float and 0 < c < 1 for c in code.co_consts)
    return Code(frozenset(names), tuple(dropping), elementwise, literal, adds)


def values_named_by(cls: type) -> Iterator[object]:
    """A class's attributes, and the globals and enclosed variables that its methods name."""
    yield from (value for name, value in vars(cls).items() if not name.startswith("__"))
    names = _code_of(cls).names
    for _, method in _methods(cls):
        yield from (method.__globals__[name] for name in names & method.__globals__.keys())
        for cell in method.__closure__ or ():
            with suppress(ValueError):  # a variable that has no value yet
                yield cell.cell_contents


def instructions_of(module: nn.Module) -> Iterator[list[dis.Instruction]]:
    """The bytecode of each of a module's methods, and of the functions that they name."""
    for _, method in _methods(type(module)):
        yield from (list(dis.get_instructions(code)) for code in _with_helpers(method, set()))


def uses_in_forward(module: nn.Module, name: str) -> set[object]:
    """What ``forward`` does next with an attribute, such as to read its ``"weight"``."""
    forward = inspect.unwrap(type(module).forward)
    steps = pairwise(dis.get_instructions(forward) if isinstance(forward, FunctionType) else ())
    return {
        after.argval
        for op, after in steps
        if op.opname in ("LOAD_ATTR", "LOAD_METHOD") and op.argval == name
    }


def code_of(module: nn.Module) -> Code:
    return _code_of(type(module))  # type: ignore[arg-type]
