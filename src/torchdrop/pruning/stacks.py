"""Chooses the layers that ``td.prune`` keeps, and removes the others."""

from __future__ import annotations

import copy
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import filterfalse
from typing import Any, TypeVar

from torch import nn

from torchdrop.applying import unwrapped
from torchdrop.engine.anatomy.layers import Layer
from torchdrop.engine.anatomy.origin import is_own_code
from torchdrop.engine.anatomy.parts import Part, named
from torchdrop.engine.anatomy.view import ModelView
from torchdrop.engine.handle import handles_in
from torchdrop.engine.method import validate
from torchdrop.engine.tensors import tensors_in
from torchdrop.engine.torch_internals import children_of
from torchdrop.errors import TorchdropError
from torchdrop.pruning.belongings import Stack, suspects, take_along
from torchdrop.pruning.configs import match_config, pretrained_models, update_counts

_Model = TypeVar("_Model", bound=nn.Module)
_INDEX = r"^(layer|block)_?(idx|id|index|num|number)$"


def prune(model: _Model, keep: float = 0.5, *, along: str | Sequence[str] | None = None) -> _Model:
    """Return a copy of a model with evenly spaced layers removed, for faster inference.

    >>> small = td.prune(model, keep=0.5)
    >>> small.save_pretrained("small")

    Train with ``td.LayerDrop`` at a rate of about ``1 - keep`` first, or the copy will be far worse
    than the model. The copy has no methods applied, and its config matches it. Each stack keeps
    its first layer, any that others depend on, and that share of each kind of layer.

    Args:
        model: A model with stacks of residual layers. It is not changed.
        keep: The share of each stack's layers to keep, above 0 and up to 1.
        along: The paths of the attributes that go with the layers. A list or tensor with an item
            for each layer is cut likewise, and indices of layers are renumbered. ``[]`` says
            that there are none.

    Raises:
        TorchdropError: If no layer can go, a Hugging Face config cannot describe the copy, or
            the model may depend on the layers' positions and ``along`` is not given.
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
    # Tensors that a module keeps from its last pass are in a graph, which cannot be copied.
    kept = tensors_in([vars(module) for module in original.modules()])
    pruned: Any = copy.deepcopy(original, {id(x): x.detach().clone() for x in kept if x.grad_fn})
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
    shrinking = [stack for stack in stacks if len(stack.kept) < stack.length]
    if along is not None:
        paths = [along] if isinstance(along, str) else along
        take_along(shrinking, paths)
        stacks = [s for s in stacks if view.root.module.get_submodule(s.part.path) is s.part.module]
    mended = update_counts(stacks)
    for stack in shrinking if along is None else ():
        if doubts := list(dict.fromkeys(suspects(stack, mended))):
            raise TorchdropError(
                f"prune would keep the layers {stack.kept} of {stack.part.path or view.name!r}, "
                f"but {', and '.join(doubts[:4])}. Name what goes with the layers, as in "
                "prune(model, along=['norms']), or pass along=[] if nothing does."
            )
    for stack in stacks:
        _remove_layers(stack)
    for part in pretrained_models(view.root):
        match_config(part.module)
    return pruned


def _by_kind(stack: Part, layers: list[Layer]) -> list[list[Layer]]:
    """Group the layers, since even spacing alone could remove all of Gemma's global attention."""
    configs = (vars(part.module).get("config") for part in stack.ancestors())
    # Not the class's attribute, which in a ResNet's config lists the types to choose from.
    listed = (getattr(config, "__dict__", {}).get("layer_types") or () for config in configs)
    kinds = next((kinds for kinds in listed if len(kinds) == len(layers)), None)
    if kinds is None and not any("config" in vars(part.module) for part in stack.ancestors()):
        kinds = [tuple(part.class_name for part in layer.part.walk()) for layer in layers]
        counts = Counter(kinds)
        # A library's layer that is alone of its kind, as a stage's first is, counts with the rest.
        usual = counts.most_common(1)[0][0]
        kinds = [
            kind if counts[kind] > 1 or layer.part.is_own_code else usual
            for kind, layer in zip(kinds, layers, strict=True)
        ]
    kinds = kinds or [None] * len(layers)
    groups = defaultdict(list)
    for kind, layer in zip(kinds, layers, strict=True):
        groups[kind].append(layer)
    return list(groups.values())


def _stacks(layers: list[Layer], keep: float) -> list[Stack]:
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
            Stack(part, len(modules), [i for i, m in enumerate(modules) if m not in gone])
        )
    return stacks


def _remove_layers(stack: Stack) -> None:
    children = children_of(stack.part.module)
    before = list(children.items())
    children.clear()
    for new, old in enumerate(stack.kept):
        name, module = before[old]
        # Names such as torchvision's encoder_layer_3 are numbered again too.
        children[re.sub(rf"(?<!\d){old}$", str(new), name)] = module
        for inner in filterfalse(
            is_own_code, module.modules()
        ):  # a key-value cache has one slot for each index
            indices = [
                k
                for k, v in vars(inner).items()
                if type(v) is int and v == old and named(_INDEX, k)
            ]
            vars(inner).update(dict.fromkeys(indices, new))
