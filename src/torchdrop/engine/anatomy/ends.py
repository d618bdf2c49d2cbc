"""The two ends of a model: where tokens or patches enter, and the last linear layer."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from torch import nn

from torchdrop.engine.anatomy.code import uses_in_forward
from torchdrop.engine.anatomy.layers import Layer
from torchdrop.engine.anatomy.parts import CONVOLUTIONS, Part, named

_HEAD = r"classif|head|score|logit|qa_out|(^|\.)(cls|fc|out|output|proj_out)($|\.)"
_TOKENS = r"word|tok|wte|vocab|src|tgt|source|target"
_NOT_TOKENS = r"pos|wpe|type|segment|rel|bias|lang|time|prompt"


def is_embedder(part: Part) -> bool:
    """Whether this is a model of sentence-transformers, whose loss is a module around it."""
    of_library = any(c.__module__.startswith("sentence_tr") for c in type(part.module).__mro__)
    return of_library and isinstance(part.module, nn.Sequential)


def _is_idle_pooler(part: Part) -> bool:
    """sentence-transformers pools the tokens itself, unless the encoder has a classifier."""
    if part.parent is None or part.parent.name != "pooler":
        return False
    above = list(part.ancestors())
    return any(map(is_embedder, above)) and not any("Classif" in p.class_name for p in above)


def head_candidates(root: Part, layers: list[Layer]) -> list[Part]:
    """The linear layers that belong to no repeated layer."""
    inside = {part for layer in layers for part in layer.part.walk()}
    return [
        linear
        for linear in root.linears()
        if linear not in inside
        and not _is_idle_pooler(linear)
        and not isinstance(linear.parent and linear.parent.module, nn.MultiheadAttention)
    ]


def find_head(root: Part, layers: list[Layer]) -> Part | None:
    """A guess at the last linear layer. The first training step confirms or corrects it."""
    graph_layers = [part for part in _weighted_layers(root) if _is_of_graphs(part)]
    candidates = head_candidates(root, layers) or graph_layers
    # Some models register their head before the backbone, so a name outranks the order.
    by_name = [part for part in candidates if named(_HEAD, part.path) and "aux" not in part.path]
    if by_name:
        return by_name[-1]
    order = {part: index for index, part in enumerate(root.walk())}
    end = max((order[layer.part] for layer in layers), default=-1)
    return next((part for part in reversed(candidates) if order[part] > end), None)


def _is_of_graphs(part: Part) -> bool:
    """Whether this is a message-passing or linear layer of PyTorch Geometric."""
    bases = (c for c in type(part.module).__mro__ if c.__module__.startswith("torch_geometric."))
    return any(named("^MessagePassing$|Linear$", base.__name__) for base in bases)


def _weighted_layers(part: Part) -> Iterator[Part]:
    others = (nn.Embedding, nn.EmbeddingBag, nn.RNNBase, *CONVOLUTIONS)
    if part.features or isinstance(part.module, others) or _is_of_graphs(part):
        yield part
    else:
        for child in part.children:
            yield from _weighted_layers(child)


def _widths(part: Part) -> tuple[object, object]:
    names = ("in_channels", "out_channels")
    first, second = part.features or (getattr(part.module, name, None) for name in names)
    return first, second


def _only_lends_weights(layer: Part) -> bool:
    """Whether its parent reads its weights and does not call it, as Mamba does ``dt_proj``."""
    if layer.parent is None:
        return False
    uses = uses_in_forward(layer.parent.module, layer.name)
    # The libraries call such a layer only once it is quantised.
    return "weight" in uses and (uses <= {"weight", "bias"} or not layer.parent.is_own_code)


def find_hidden_layers(root: Part) -> list[Part]:
    """The layers before which plain dropout belongs, in a model that has none.

    The first layer reads the model's input. So does any of its width that no other layer feeds.
    """
    layers = list(_weighted_layers(root))
    if not layers:
        return []
    made = [(layer, _widths(layer)[1]) for layer in layers]
    unfed = [x for x in layers if all(x is y or width != _widths(x)[0] for y, width in made)]
    first = next((x for x in layers if not named(_HEAD, x.path)), layers[0])
    width = _widths(first)[0]
    reading_input = {first, *(x for x in unfed if width and _widths(x)[0] == width != -1)}
    hidden = [
        layer
        for layer in layers
        if layer not in reading_input
        and not isinstance(layer.module, nn.Embedding | nn.EmbeddingBag)
        and not _only_lends_weights(layer)
    ]
    # Neighbouring cells of a feature map are alike, so dropout between convolutions does little.
    return [layer for layer in hidden if not layer.is_convolution] or hidden[-1:]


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
