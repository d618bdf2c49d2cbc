"""Reads from a module's bytecode whether it depends on the positions of its layers."""

from __future__ import annotations

from collections.abc import Iterator
from dis import Instruction

from torch import nn

from torchdrop.engine.anatomy.code import instructions_of

_Triple = tuple[Instruction, Instruction, Instruction]


def _triples(code: list[Instruction]) -> Iterator[_Triple]:
    return zip(code, code[1:], code[2:], strict=False)


def _is_subscript(op: Instruction) -> bool:
    return op.opname == "BINARY_SUBSCR" or op.argrepr == "[]"


def _loads(op: Instruction, attribute: str) -> bool:
    return op.opname == "LOAD_ATTR" and op.argval == attribute


def _variables(op: Instruction) -> tuple[str, ...]:
    """From Python 3.13 on, one instruction may name two."""
    return (
        () if "FAST" not in op.opname else op.argval if type(op.argval) is tuple else (op.argval,)
    )


def _is_inner_position(op: Instruction) -> bool:
    """Whether it loads a literal index or slice, other than that of the first or the last layer."""
    is_literal = op.opname in ("LOAD_CONST", "LOAD_SMALL_INT")
    return is_literal and op.argval not in (0, -1)


def is_used_as_index(module: nn.Module, attribute: str) -> bool:
    """Whether the code has ``something[self.attribute]``."""
    triples = (triple for code in instructions_of(module) for triple in _triples(code))
    return any(_loads(op, attribute) and _is_subscript(after) for op, after, _ in triples)


def uses_positions(module: nn.Module, stack: str) -> bool:
    """Whether the code does more with a list of layers than run each in turn."""
    codes = list(instructions_of(module))
    # A Hugging Face model returns each layer's output there.
    reads_outputs = any(
        op.argval == "hidden_states" and op.opname in ("LOAD_ATTR", "LOAD_CONST")
        for code in codes
        for op in code
    )
    return reads_outputs or any(_uses_positions(code, stack) for code in codes)


def names_beside(module: nn.Module, stack: str) -> set[object]:
    """The attributes and keys that the methods which use the stack read."""
    codes = (code for code in instructions_of(module) if any(_loads(op, stack) for op in code))
    return {op.argval for code in codes for op in code if isinstance(op.argval, str)}


def _uses_positions(code: list[Instruction], stack: str) -> bool:
    triples = list(_triples(code))
    # From Python 3.12 on, a mark on the instruction shows that the attribute is called.
    uses = [after for op, after, _ in triples if _loads(op, stack) and "NULL" not in op.argrepr]
    if not uses or any(map(_is_inner_position, uses)):
        return bool(uses)
    outputs = {
        name for op, after, _ in triples if after.argval == "append" for name in _variables(op)
    }
    is_collecting = outputs or any(
        "listcomp" in op.argrepr or op.opname == "LIST_APPEND" for op in code
    )
    if is_collecting and any(
        op.argval in ("cat", "concat", "concatenate", "hstack") for op in code
    ):
        return True
    for op, after, last in triples:
        if (
            outputs.intersection(_variables(op))
            and _is_inner_position(after)
            and _is_subscript(last)
        ):
            return True
    if all(after.opname == "GET_ITER" for after in uses):
        return False
    # Under range, enumerate or zip: whether the loop's first variable does more than pick a layer.
    stores = (
        after if _variables(after) else last
        for op, after, last in triples
        if op.opname == "FOR_ITER"
    )
    counters = {name for store in stores for name in _variables(store)[:1]}
    return any(
        op.opname.startswith("LOAD")
        and counters.intersection(_variables(op))
        and not (_loads(before, stack) and _is_subscript(after))
        for before, op, after in triples
    )
