"""The two ends of a model: where tokens or patches enter, and the last linear layer."""

from __future__ import annotations

from contextlib import suppress

from torch import nn

from torchdrop.engine.anatomy.layers import Layer
from torchdrop.engine.anatomy.parts import CONVOLUTIONS, Part, named

_HEAD = r"classif|head|score|logit|qa_out|(^|\.)(cls|fc|out|output|proj_out)($|\.)"
_TOKENS = r"word|tok|wte|vocab|src|tgt|source|target"
_NOT_TOKENS = r"pos|wpe|type|segment|rel|bias|lang|time|prompt"


def head_candidates(root: Part, layers: list[Layer]) -> list[Part]:
    """The linear layers that belong to no repeated layer."""
    inside = {part for layer in layers for part in layer.part.walk()}
    return [
        linear
        for linear in root.linears()
        if linear not in inside
        and not isinstance(linear.parent and linear.parent.module, nn.MultiheadAttention)
    ]


def find_head(root: Part, layers: list[Layer]) -> Part | None:
    """A guess at the last linear layer. The first training step confirms or corrects it."""
    candidates = head_candidates(root, layers)
    # Some models register their head before the backbone, so a name outranks the order.
    by_name = [part for part in candidates if named(_HEAD, part.path) and "aux" not in part.path]
    if by_name:
        return by_name[-1]
    order = {part: index for index, part in enumerate(root.walk())}
    end = max((order[layer.part] for layer in layers), default=-1)
    return next((part for part in reversed(candidates) if order[part] > end), None)


def find_token_embeddings(root: Part) -> list[Part]:
    """The embeddings of input tokens, or nothing where that cannot be told."""
    tables = [
        part
        for part in root.walk()
        if hasattr(part.module, "weight")
        and (hasattr(part.module, "num_embeddings") or hasattr(part.module, "padding_idx"))
    ]
    declared = []
    for part in root.walk():
        if hasattr(part.module, "get_input_embeddings"):
            with suppress(NotImplementedError, AttributeError):
                declared.append(part.module.get_input_embeddings())  # type: ignore[operator]
    if declared:
        weights = [getattr(module, "weight", None) for module in declared]
        names = {t.name for t in tables if any(t.module.weight is weight for weight in weights)}
        found = [table for table in tables if table.name in names]
        # An encoder-decoder's `shared` table only lends its weight to the two that are called.
        return [part for part in found if part.name != "shared"] or found
    tables = [part for part in tables if not named(_NOT_TOKENS, part.name)]
    return tables if len(tables) == 1 else [t for t in tables if named(_TOKENS, t.path)]


def find_patch_embedding(root: Part) -> Part | None:
    """The module that turns an image into patches, or sound into frames."""
    for part in root.walk():
        module = part.module
        if isinstance(module, CONVOLUTIONS):
            whole_patches = module.kernel_size == module.stride and part.is_strided
            if whole_patches and module.in_channels <= 4:
                return part
        elif named(r"patch_?embed|(?<!positional)ConvEmbed", f"{part.name} {part.class_name}"):
            maps = [p for p in part.walk() if isinstance(p.module, (*CONVOLUTIONS, nn.Linear))]
            if maps:
                return maps[0] if isinstance(module, nn.ModuleList) else maps[-1]
        elif part.name == "feature_projection":
            return part
    return None
