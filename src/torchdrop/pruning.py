"""``td.prune``: a shallower copy of a model that was trained with LayerDrop."""

from __future__ import annotations

import copy
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from torchdrop.applying import unwrapped
from torchdrop.engine.anatomy.layers import Layer
from torchdrop.engine.anatomy.parts import Part, named
from torchdrop.engine.anatomy.view import ModelView
from torchdrop.engine.handle import handles_in
from torchdrop.engine.method import validate
from torchdrop.engine.torch_internals import children_of
from torchdrop.errors import TorchdropError

_Model = TypeVar("_Model", bound=nn.Module)
_COUNT = r"(^|_)(n|num)_?(\w+_)?(layers?|blocks?)$|coder_layers$|^depths?$"
_INDEX = r"^(layer|block)_?(idx|id|index|num|number)$"


class _Stack(NamedTuple):
    """A list of layers: its part, its length, and the positions that stay."""

    part: Part
    length: int
    kept: list[int]


def prune(model: _Model, keep: float = 0.5) -> _Model:
    """Return a copy of a model with evenly spaced layers removed, for faster inference.

    >>> small = td.prune(model, keep=0.5)
    >>> small.save_pretrained("small")

    Train with ``td.LayerDrop`` at a rate of about ``1 - keep`` first, or the copy will be far worse
    than the model. The copy has no methods applied, and its config matches it. Each stack keeps
    its first layer, any that others depend on, and that share of each kind of layer.

    Args:
        model: A model with stacks of residual layers. It is not changed.
        keep: The share of each stack's layers to keep, above 0 and up to 1.

    Raises:
        TorchdropError: If no layer can go, or a Hugging Face config cannot describe the copy.
    """
    validate.number("prune", "keep", keep, 0, 1)
    if keep == 0:
        raise TorchdropError("prune: keep=0 would leave no layer. Give a share above 0.")
    original = unwrapped(model)
    if hasattr(original, "peft_config"):
        raise TorchdropError(
            "prune needs a plain model, and this one has peft adapters. Call handle.remove() and "
            "model.merge_and_unload() first."
        )
    pruned: Any = copy.deepcopy(original)
    for handle in handles_in(pruned):
        handle.remove()
    view = ModelView(pruned)
    stacks = _stacks(view.layers, keep)
    if keep < 1 and all(len(stack.kept) == stack.length for stack in stacks):
        found = f"{len(view.layers)} residual layers" if view.layers else "no stack of layers"
        can_shrink = any(len(stack.kept) < stack.length for stack in _stacks(view.layers, 0))
        raise TorchdropError(
            f"prune would remove nothing from {view.name}, which has {found}. "
            + ("Lower keep=." if can_shrink else "It needs a list of several layers of one kind.")
        )
    _update_counts(stacks)
    for stack in stacks:
        _remove_layers(stack)
    for part in _pretrained_models(view.root):
        _match_config(part.module)
    return pruned


def _by_kind(stack: Part, layers: list[Layer]) -> list[list[Layer]]:
    """Group the layers, since even spacing alone could remove all of Gemma's global attention."""
    configs = (vars(part.module).get("config") for part in stack.ancestors())
    # Not the class's attribute, which in a ResNet's config lists the types to choose from.
    listed = (getattr(config, "__dict__", {}).get("layer_types") or () for config in configs)
    kinds = next((kinds for kinds in listed if len(kinds) == len(layers)), [None] * len(layers))
    groups = defaultdict(list)
    for kind, layer in zip(kinds, layers, strict=True):
        groups[kind].append(layer)
    return list(groups.values())


def _stacks(layers: list[Layer], keep: float) -> list[_Stack]:
    by_parent: dict[Part, list[Layer]] = defaultdict(list)
    for layer in layers:
        assert layer.part.parent is not None
        by_parent[layer.part.parent].append(layer)
    stacks = []
    for part, members in by_parent.items():
        spaced: set[Part] = set()
        for alike in _by_kind(part, members):
            count = max(1, int(keep * len(alike) + 0.5))
            spaced |= {alike[i * len(alike) // count].part for i in range(count)}
        gone = [x.part.module for x in members if x.part not in spaced and not x.is_essential]
        modules = list(children_of(part.module).values())
        stacks.append(
            _Stack(part, len(modules), [i for i, m in enumerate(modules) if m not in gone])
        )
    return stacks


def _remove_layers(stack: _Stack) -> None:
    children = children_of(stack.part.module)
    before = list(children.items())
    children.clear()
    for new, old in enumerate(stack.kept):
        name, module = before[old]
        # Names such as torchvision's encoder_layer_3 are numbered again too.
        children[re.sub(rf"(?<!\d){old}$", str(new), name)] = module
        for inner in module.modules():  # a key-value cache has one slot for each index
            indices = [
                k
                for k, v in vars(inner).items()
                if type(v) is int and v == old and named(_INDEX, k)
            ]
            vars(inner).update(dict.fromkeys(indices, new))


def _holders(stack: _Stack) -> list[Any]:
    """The modules around a stack, and their configs, any of which may state its length."""
    modules = [part.module for part in stack.part.ancestors()]
    configs = [vars(module)["config"] for module in modules if "config" in vars(module)]
    for config in configs:
        inner = (getattr(config, name, None) for name in getattr(config, "sub_configs", ()))
        configs += [found for found in inner if found is not None]
    return [holder for holder in (*modules, *configs) if hasattr(holder, "__dict__")]


def _update_counts(stacks: list[_Stack]) -> None:
    """Shorten each number of layers, and each list with an item for each layer."""
    by_holder: dict[int, tuple[Any, list[_Stack]]] = {}
    for stack in stacks:
        for holder in {id(holder): holder for holder in _holders(stack)}.values():
            by_holder.setdefault(id(holder), (holder, []))[1].append(stack)
    for holder, inside in by_holder.values():
        for name, value in list(vars(holder).items()):
            vars(holder)[name] = _shortened(name, value, inside, stacks, holder)
        stages = getattr(holder, "stage_names", ())  # a ViT that can be a backbone names each layer
        if len(inside) == 1 and len(stages) == inside[0].length + 1 and hasattr(holder, "to_dict"):
            kept = inside[0].kept
            ends = sorted({sum(i < end % len(stages) for i in kept) for end in holder.out_indices})
            holder.stage_names = stages[: len(kept) + 1]
            holder.out_indices = ends


def _shortened(
    name: str, value: Any, inside: list[_Stack], every: list[_Stack], holder: Any
) -> Any:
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


def _pretrained_models(part: Part) -> Iterator[Part]:
    if hasattr(part.module, "save_pretrained") and "config" in vars(part.module):
        yield part
    else:
        for child in part.children:
            yield from _pretrained_models(child)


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


def _match_config(model: Any) -> None:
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
