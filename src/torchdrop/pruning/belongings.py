"""What a model holds for each layer outside the layer, and the indices that name its layers.

They are told by their values and by how the code uses them, which can only raise a suspicion. So
each is refused, until ``along=`` says what to do with it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from torch import Tensor, nn

from torchdrop.engine.anatomy.code import code_of
from torchdrop.engine.anatomy.parts import CONTAINERS, Part
from torchdrop.engine.torch_internals import buffers_of, children_of, parameters_of
from torchdrop.errors import TorchdropError, suggest
from torchdrop.pruning.positions import is_used_as_index, names_beside, uses_positions


class Stack(NamedTuple):
    """A list of layers: its part, its length, and the positions that stay."""

    part: Part
    length: int
    kept: list[int]


class Belonging(NamedTuple):
    """An attribute of a module or a config around a stack."""

    path: str
    holder: Any
    name: str
    stack: Stack

    @property
    def value(self) -> Any:
        return getattr(self.holder, self.name)


def _attributes(holder: Any) -> dict[str, Any]:
    found = {name: value for name, value in vars(holder).items() if not name.startswith("__")}
    if isinstance(holder, nn.Module):
        found = {name: value for name, value in found.items() if name not in vars(nn.Module())}
        found |= children_of(holder) | parameters_of(holder) | buffers_of(holder)
    return found


def around(stack: Stack) -> Iterator[tuple[Part, Belonging]]:
    """Each attribute of the modules that hold a stack, of their other children and of configs."""
    line = [stack.part, *stack.part.ancestors()]
    parts = [*line[1:], *(p for above in line[1:] for p in above.children if p not in line)]
    for part in (part for part in parts if part.children or part.is_own_code):
        holders = [(part.path, part.module)]
        for path, holder in holders:
            for name, value in _attributes(holder).items():
                at = f"{path}.{name}".lstrip(".")
                if hasattr(value, "to_dict") and hasattr(value, "__dict__"):
                    holders += [(at, value)] if all(value is not h for _, h in holders) else []
                elif value is not stack.part.module:
                    yield part, Belonging(at, holder, name, stack)


def _indices(value: Any) -> list[int] | None:
    """The numbers in a list, set or dict that may name layers, alone or at the start of a pair."""
    if not isinstance(value, list | tuple | set | dict | nn.ModuleDict | nn.ParameterDict):
        return None
    items: list[Any] = list(value)
    items = [item[0] if isinstance(item, list | tuple) and item else item for item in items]
    items = [int(item) if isinstance(item, str) and item.isdecimal() else item for item in items]
    return items if items and all(type(item) is int for item in items) else None


def _length(value: Any) -> int | None:
    is_list = isinstance(value, list | tuple | nn.ModuleList | nn.ParameterList)
    return len(value) if is_list or (isinstance(value, Tensor) and value.ndim) else None


def _may_name_layers(part: Part, item: Belonging) -> bool:
    value, length, left = item.value, item.stack.length, len(item.stack.kept)
    line = [part, *part.ancestors()] if item.holder is part.module else list(part.walk())
    readers = [p.module for p in line if item.name in code_of(p.module).names]
    if type(value) is int:
        if item.holder is part.module and not part.is_own_code:  # such as the number of a stage
            return False
        is_index = any(is_used_as_index(module, item.name) for module in readers)
        return is_index and (0 < value <= length or -length - 1 <= value < -left - 1)
    if (indices := _indices(value)) is None or not all(0 <= i <= length for i in indices):
        return False
    if any(
        isinstance(entry, list | tuple) for entry in value
    ):  # such as Whisper's layers and heads
        return not isinstance(item.holder, nn.Module) and all(len(entry) == 2 for entry in value)
    stages = (p for p in item.stack.part.ancestors() if isinstance(p.module, CONTAINERS))
    if not part.is_own_code and any(len(p.children) == len(value) for p in stages):
        return False  # a setting of each stage
    is_rising = isinstance(value, set) or all(a < b for a, b in pairwise(indices))
    return bool(readers) and is_rising and (max(indices) >= left or part.is_own_code)


def suspects(stack: Stack, mended: set[tuple[int, str]]) -> list[str]:
    """Say what in the model may depend on the positions of a stack's layers.

    Args:
        mended: The attributes that are taken care of, by their holder's id and their name.
    """
    found = []
    for part, item in around(stack):
        if (id(item.holder), item.name) in mended:
            continue
        is_own = part.is_own_code and part in stack.part.ancestors()
        is_a_count = type(item.value) is int and item.value == stack.length
        if is_own and _length(item.value) in (stack.length - 1, stack.length, stack.length + 1):
            found.append(f"{item.path!r} has about one item for each layer")
        elif _may_name_layers(part, item) and not is_a_count:
            found.append(f"{item.path!r} may name layers by their index")
    for holder in stack.part.ancestors():
        if holder.is_own_code and uses_positions(holder.module, stack.part.name):
            found.append(f"the code of {holder.class_name} may use the layers' positions")
        if holder.is_own_code:
            counts = _stale_counts(holder, stack, mended)
            found += [f"{path!r} may be the number of layers" for path in counts]
    found += [f"each layer holds its position in {name!r}" for name in _own_positions(stack)]
    return found


def _stale_counts(part: Part, stack: Stack, mended: set[tuple[int, str]]) -> Iterator[str]:
    """The numbers that equal a stack's length, and are read in the code that runs it."""
    names = names_beside(part.module, stack.part.name)
    inner = {f"{k}.": v for k, v in vars(part.module).items() if k in names}
    for prefix, holder in {"": part.module, **inner}.items():
        values = holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})
        for name in names & values.keys():
            is_count = type(values[name]) is int and values[name] == stack.length
            if is_count and (id(holder), name) not in mended:
                yield part.path_to(f"{prefix}{name}")


def _own_positions(stack: Stack) -> dict[str, list[nn.Module]]:
    """The attributes of the user's own layers that count them from 0 or 1, with their modules."""
    found: dict[str, list[nn.Module]] = {}
    for position, layer in enumerate(stack.part.children):
        for part in (inner for inner in layer.walk() if inner.is_own_code):
            for name, value in vars(part.module).items():
                if type(value) is int and value - position in (0, 1) and part.mentions(name):
                    path = f"{part.below(layer)}.{name}".lstrip(".")
                    found.setdefault(path, []).append(part.module)
    return {path: modules for path, modules in found.items() if len(modules) == stack.length > 2}


def take_along(stacks: list[Stack], paths: Sequence[str]) -> None:
    """Cut or renumber the attributes that the user has named, as their stack will be."""
    items = {item.path: item for stack in reversed(stacks) for _, item in around(stack)}
    for path in paths:
        own = [(s, modules) for s in stacks if (modules := _own_positions(s).get(path))]
        for stack, modules in own:
            for new, old in enumerate(stack.kept):
                vars(modules[old])[path.rpartition(".")[2]] += new - old
        if path in items:
            item = items[path]
            setattr(item.holder, item.name, _changed(item))
        elif not own and all(path != stack.part.path for stack in stacks):
            raise TorchdropError(
                f"prune: along= names {path!r}, which is no attribute beside a stack of layers."
                + suggest(path, items)
            )


def _changed(item: Belonging) -> Any:
    value, kept = item.value, item.stack.kept

    def renumbered(index: int) -> int:
        """The last layer up to this one that stays, which has the output that this one had."""
        if index < 0:
            return -max(1, sum(i >= item.stack.length + index for i in kept))
        return sum(i <= index for i in kept) - (index < item.stack.length)

    if _length(value) == item.stack.length:
        if isinstance(value, Tensor):
            rows = value.detach()[kept]
            return (
                nn.Parameter(rows, value.requires_grad) if isinstance(value, nn.Parameter) else rows
            )
        return type(value)([value[i] for i in kept])
    if type(value) is int:
        return renumbered(value)
    if isinstance(value, list | tuple | set) and _indices(value):
        changed = [
            renumbered(entry) if type(entry) is int else [kept.index(entry[0]), *entry[1:]]
            for entry in value
            if type(entry) is int or entry[0] in kept  # a head goes with its layer
        ]
        if changed:
            return type(value)(changed)
    raise TorchdropError(
        f"prune cannot take {item.path!r} along: it neither has one item for each of the "
        f"{item.stack.length} layers, nor holds the index of one that stays. Leave it out of "
        f"along=, and change it in the copy, which keeps the layers {kept}."
    )
