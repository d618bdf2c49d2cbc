"""Residual layers: the repeated blocks of a Transformer or a ResNet."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from torch import nn

from torchdrop.engine.anatomy.attention import Attention
from torchdrop.engine.anatomy.code import code_of
from torchdrop.engine.anatomy.parts import CONTAINERS, Part, named
from torchdrop.engine.anatomy.patterns import is_within
from torchdrop.engine.torch_internals import parameters_of

_SHORTCUT = r"downsample|shortcut|skip|merg"
_SIDE_BY_SIDE = r"expert|heads?$|branch|adapter|lora"
_RESIDUAL_FLAGS = ("use_res_connect", "has_skip", "has_residual", "use_residual", "residual")
_FEED_FORWARD_OUTPUT = (
    r"(fc_?2|down_proj|wo|c_proj|lin(ear)?_?2|4h_to_h|fc_out|w2|output\.dense|layer_2)$"
)
_NOT_FEED_FORWARD = r"bottleneck|router|(^|[._])gate$|adapter|att(n|en)|mamba|mixer|(^|\.)se\."


@dataclass(frozen=True)
class Layer:
    """One of a model's repeated residual blocks, with the attention modules inside it."""

    part: Part
    attentions: list[Attention]

    @cached_property
    def outside_attention(self) -> list[Part]:
        """The layer's parts that belong to none of its attention modules."""
        inside = {inner for attention in self.attentions for inner in attention.part.walk()}
        return [part for part in self.part.walk() if part not in inside]

    @property
    def is_residual(self) -> bool:
        """False for the blocks of mobile networks that say that they have no shortcut."""
        return not any(vars(self.part.module).get(flag) is False for flag in _RESIDUAL_FLAGS)

    @property
    def is_essential(self) -> bool:
        """Whether later layers depend on it, for a change of shape or a shared position bias."""
        reshapes = any(
            part.is_strided or (named(_SHORTCUT, part.name) and part.matrices)
            for part in self.outside_attention
        )
        widens = any(
            child.name == "proj" and child.features and child.features[0] != child.features[1]
            for child in self.part.children
        )
        return not self.is_residual or reshapes or widens or self._owns_shared_bias

    @property
    def _owns_shared_bias(self) -> bool:
        assert self.part.parent is not None
        last = dict(self.part.parent.children[-1].module.named_parameters())
        own = (name for name, _ in self.part.module.named_parameters() if name not in last)
        return any(named(r"(^|[._])(rel|relative|pos|position)_", name) for name in own)

    @cached_property
    def feed_forward_outputs(self) -> list[Part]:
        """The linear layers that take a feed-forward activation back to the model's width."""
        outside = set(self.outside_attention)
        linears = [
            linear
            for linear in self.part.linears(pointwise=bool(self.attentions))
            if linear in outside and not named(_NOT_FEED_FORWARD, linear.below(self.part))
        ]
        best: dict[Part | None, tuple[tuple[bool, bool], Part]] = {}
        for index, linear in enumerate(linears):
            wide, narrow = linear.features or (0, 0)
            expansions = ((narrow, wide), (narrow, 2 * wide))
            by_name = named(_FEED_FORWARD_OUTPUT, linear.path)
            by_shape = wide >= narrow and any(up.features in expansions for up in linears[:index])
            rank = (by_name, wide > narrow)
            if (by_name or by_shape) and rank >= best.get(linear.parent, (rank,))[0]:
                best[linear.parent] = (rank, linear)
        return [linear for _, linear in best.values()]

    @property
    def expert_activations(self) -> list[tuple[Part, str]]:
        """The module and method that activate experts whose weights are stacked in one tensor."""
        found = []
        for part in self.outside_attention:
            weights = (w for p in (part, *part.children) for w in parameters_of(p.module).values())
            stacked = any(w is not None and w.ndim == 3 for w in weights)
            if stacked and named(r"expert|moe", part.class_name):
                gate = [(part, "_apply_gate")] if hasattr(part.module, "_apply_gate") else []
                found += [(c, "forward") for c in part.children if named("^act", c.name)] or gate
        return found

    @property
    def branch_outputs(self) -> list[Part]:
        """The modules whose outputs the layer adds to its shortcut."""
        children = {child.name: child for child in self.part.children}
        closing = [children.get(f"post_{name}_layernorm") for name in ("attention", "feedforward")]
        if all(closing):  # a norm closes each branch, and would undo any scaling before it
            return [norm for norm in closing if norm]
        mixtures = [p.parent for p in self.outside_attention if p.name == "experts" and p.parent]
        if self.part in mixtures:
            mixtures = [children["experts"]]
        ends = [attention.output for attention in self.attentions if attention.output]
        ends += mixtures or self.feed_forward_outputs
        weighted = [
            part
            for part in self.part.walk()
            if (part.is_convolution or isinstance(part.module, nn.Linear) or part.is_map_norm)
            and not named(rf"{_SHORTCUT}|(^|\.)(se|squeeze\w*|proj)\.", part.below(self.part))
        ]
        return list(dict.fromkeys(ends or weighted[-1:]))


def _is_layer(part: Part, attentions: list[Attention]) -> bool:
    stack = part.parent
    if stack is None or not isinstance(stack.module, nn.ModuleList | nn.Sequential):
        return False
    if isinstance(part.module, CONTAINERS) or named(_SIDE_BY_SIDE, stack.name):
        return False
    if any(attention.part is part for attention in attentions):
        return False
    inside = list(part.walk())
    # A sum inside attention may be its mask, and no shortcut.
    not_shortcuts = {inner for attention in attentions for inner in attention.part.walk()}
    # The sum may also be a leaf of its own, such as a gated residual.
    composite = (p for p in inside if p.children or named("resid|skip|add", p.class_name))
    summing = (p for p in composite if not isinstance(p.module, CONTAINERS))
    if not any(code_of(inner.module).adds for inner in summing if inner not in not_shortcuts):
        return False
    if part.matrices >= 2 and any(inner.is_norm for inner in inside):
        return True
    return part.matrices > 0 and sum(s.class_name == part.class_name for s in stack.children) > 1


def find_layers(part: Part, attentions: list[Attention]) -> list[Layer]:
    """The innermost whole layers: Swin's blocks and not its stages, T5's and not their halves."""
    if not part.children:
        return []
    attentions = [found for found in attentions if is_within(found.part.path, part.path)]
    inner = [layer for child in part.children for layer in find_layers(child, attentions)]
    whole = any(layer.attentions and layer.feed_forward_outputs for layer in inner)
    halves = 0 < len(attentions) <= 2 and not whole
    if (halves or not inner) and _is_layer(part, attentions):
        return [Layer(part, attentions)]
    return inner
