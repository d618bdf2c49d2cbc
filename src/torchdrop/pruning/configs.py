"""Makes the counts that a model and its config hold match the layers that stay."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from torchdrop.engine.anatomy.parts import Part, named
from torchdrop.errors import TorchdropError
from torchdrop.pruning.belongings import Stack

_COUNT = r"(^|_)(n|num)_?(\w+_)?(layers?|blocks?)$|coder_layers$|^depths?$"


def _holders(stack: Stack) -> list[Any]:
    """The modules around a stack, and their configs, any of which may state its length."""
    modules = [part.module for part in stack.part.ancestors()]
    configs = [vars(module)["config"] for module in modules if "config" in vars(module)]
    for config in configs:
        inner = (getattr(config, name, None) for name in getattr(config, "sub_configs", ()))
        configs += [found for found in inner if found is not None]
    return [holder for holder in (*modules, *configs) if hasattr(holder, "__dict__")]


def update_counts(stacks: list[Stack]) -> set[tuple[int, str]]:
    """Shorten each number of layers, and each list with an item for each layer.

    Returns:
        The attributes that were changed, by their holder's id and their name.
    """
    changed = set()
    by_holder: dict[int, tuple[Any, list[Stack]]] = {}
    for stack in stacks:
        for holder in {id(holder): holder for holder in _holders(stack)}.values():
            by_holder.setdefault(id(holder), (holder, []))[1].append(stack)
    for holder, inside in by_holder.values():
        before = dict(vars(holder))
        for name, value in before.items():
            vars(holder)[name] = _shortened(name, value, inside, stacks, holder)
        stages = getattr(holder, "stage_names", ())  # a ViT that can be a backbone names each layer
        if len(inside) == 1 and len(stages) == inside[0].length + 1 and hasattr(holder, "to_dict"):
            kept = inside[0].kept
            ends = sorted({sum(i < end % len(stages) for i in kept) for end in holder.out_indices})
            holder.stage_names = stages[: len(kept) + 1]
            holder.out_indices = ends
        changed |= {(id(holder), k) for k, v in before.items() if vars(holder)[k] is not v}
    return changed


def _shortened(name: str, value: Any, inside: list[Stack], every: list[Stack], holder: Any) -> Any:
    is_list = type(value) in (list, tuple)
    if named(_COUNT, name):
        if is_list and list(value) == [stack.length for stack in inside]:  # one for each stage
            return type(value)(len(stack.kept) for stack in inside)
        # T5's stacks each have a copy of the whole config.
        same = (s for s in (*inside, *every) if type(value) is int and s.length == value)
        return next((len(stack.kept) for stack in same), value)
    is_config = not isinstance(holder, nn.Module)
    if is_list and named(r"layer|types$|window|per_block" if is_config else r"layer_types", name):
        stack = next((stack for stack in inside if stack.length == len(value)), None)
        return type(value)(value[i] for i in stack.kept) if stack else value
    return value


def pretrained_models(part: Part) -> Iterator[Part]:
    if hasattr(part.module, "save_pretrained") and "config" in vars(part.module):
        yield part
    else:
        for child in part.children:
            yield from pretrained_models(child)


def _outline(model: nn.Module) -> dict[str, Any]:
    """What a model's modules are, and their plain settings, less those that only training reads."""
    found: dict[str, Any] = {name: weight.shape for name, weight in model.named_parameters()}
    for path, module in model.named_modules():
        if not named("drop", f"{path} {type(module).__name__}"):
            found[path] = type(module).__name__
            found |= {
                f"{path}.{name}": value
                for name, value in vars(module).items()
                if isinstance(value, int | float) and not named("^_|training|drop|checkpoint", name)
            }
    return found


def match_config(model: Any) -> None:
    """Refuse a copy that its own config would not build again."""
    name, cause = type(model).__name__, None
    try:
        with torch.device("meta"), torch.random.fork_rng(devices=[]):
            rebuilt = _outline(type(model)(type(model.config).from_dict(model.config.to_dict())))
    except Exception as error:
        cause = f"its config then gives {error!r}"
    else:
        ours = _outline(model)
        for key, value in rebuilt.items():
            # Outside the layers, a user may have added or removed a part, such as a pooler.
            matters = re.search(r"\.\d+(\.|$)", key) or (key in ours and isinstance(value, tuple))
            if matters and ours.get(key) != value:
                cause = cause or f"{key!r} depends on the number or the position of the layers"
    if cause:
        raise TorchdropError(
            f"{name} cannot be pruned so that transformers would load it again: {cause}. "
            "If its layers repeat a pattern, another keep= may fit it."
        )
