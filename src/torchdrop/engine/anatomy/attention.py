"""Attention modules and their projections."""

from __future__ import annotations

from dataclasses import dataclass

from torch import nn

from torchdrop.engine.anatomy.code import MULTI_HEAD, code_of
from torchdrop.engine.anatomy.parts import Part, named

_ATTENTION = r"att(n|en)|mhs?a|mla\b"
_ONE = r"(q|k|v|query|queries|keys?|values?)"
_QKV = (
    rf"^((to|w|lin|linear|proj|projection|fc)_?)?({_ONE}_?){{1,3}}"
    r"(_?(b_)?(proj|projection|lin|linear|layer|head|attn|net|w))?$|^(c_attn|in_proj)$"
)
_OUTPUT = r"^(w_?o|o|o_proj|c_proj|proj|projection|dense|to_out|fc|post_proj)(\.|$)|(?<!r)out"


@dataclass(frozen=True)
class Attention:
    """A module that takes a softmax over keys."""

    part: Part
    qkv: list[Part]
    """The projections to queries, keys and values: three, or fewer where they are fused."""
    output: Part | None
    """The module whose result ends the attention's residual branch."""

    @property
    def is_functional(self) -> bool:
        """Whether it uses the projections' weights directly, without calling their modules."""
        return not code_of(self.part.module).names.isdisjoint({"linear", MULTI_HEAD})

    @property
    def is_one_head(self) -> bool:
        """Whether it is one of a list of modules that are a head each."""
        return _is_one_head(self.part)

    @property
    def heads(self) -> int | None:
        """The number of heads, if the module or its config states it."""
        if self.part.parent and self.is_one_head:
            return len(self.part.parent.children)
        own = vars(self.part.module)
        for name, value in [*own.items(), *getattr(own.get("config"), "__dict__", {}).items()]:
            if isinstance(value, int) and named(r"^((n|num|nb)_?)?(attention_)?heads?$", name):
                return value
        return None

    @property
    def kernel(self) -> str | None:
        """The name of the kernel in use, if it is one that hides its weights from torch."""
        config = getattr(self.part.module, "config", None)
        kernel = getattr(config, "_attn_implementation", None)
        return None if kernel in (None, "eager", "sdpa") else kernel


def _projections(part: Part) -> list[Part]:
    linears = part.linears(pointwise=True)
    by_name = [
        linear
        for linear in linears
        if any(named(_QKV, name) for name in linear.below(part).split("."))
    ]
    if by_name:
        return by_name
    shapes = [linear.features or (0, 0) for linear in linears]
    fused = [linears[i] for i, (narrow, wide) in enumerate(shapes) if wide == 3 * narrow]
    if fused:
        return fused[:1]
    return linears[:3] if len(linears) in (3, 4) and len(set(shapes[:3])) == 1 else []


def _is_one_head(part: Part) -> bool:
    stack = part.parent
    return stack is not None and isinstance(stack.module, nn.ModuleList) and "head" in stack.name


def _output(part: Part, qkv: list[Part]) -> Part | None:
    if MULTI_HEAD in code_of(part.module).names:  # its output projection is never called
        return part
    # BERT and its kin keep the output projection beside the attention, in a wrapper.
    wrapper = next((a for a in part.ancestors() if not isinstance(a.module, nn.ModuleList)), None)
    heads = part.parent.linears() if part.parent and _is_one_head(part) else []
    wrapper = wrapper if wrapper and (heads or named(_ATTENTION, wrapper.class_name)) else None
    for holder in filter(None, (part, wrapper)):
        rest = [linear for linear in holder.linears(pointwise=True) if linear not in qkv + heads]
        by_name = [linear for linear in rest if named(_OUTPUT, linear.below(holder))]
        if by_name:
            return by_name[0]
        if len(rest) == 1:
            # One that does not return to the input's width is something else, such as a router.
            widths = {linear.features[0] for linear in qkv if linear.features}
            is_other = widths and (rest[0].features or (0, 0))[1] < min(widths) / 2
            return holder if is_other else rest[0]
    return None


def _attends(part: Part) -> bool:
    """Whether the softmax is taken here, or in a child that has no weights to project with."""
    if isinstance(part.module, nn.Softmax):
        return True
    return code_of(part.module).attends or any(
        not child.matrices and _attends(child) for child in part.children
    )


def as_attention(part: Part) -> Attention:
    qkv = [] if isinstance(part.module, nn.MultiheadAttention) else _projections(part)
    return Attention(part, qkv, _output(part, qkv))


def find_attentions(part: Part) -> list[Attention]:
    """The innermost modules that project their input and take a softmax."""
    inner = [found for child in part.children for found in find_attentions(child)]
    if named(_ATTENTION, part.class_name) and code_of(part.module).attends:
        # A softmax in a part that is not named as attention compresses or selects the keys.
        inner = [found for found in inner if named(_ATTENTION, found.part.class_name)]
    if inner or not part.matrices or not _attends(part):
        return inner
    attention = as_attention(part)
    by_name = named(_ATTENTION, part.class_name) or isinstance(part.module, nn.MultiheadAttention)
    # A classifier or a router also ends in a softmax, but never splits its input into heads.
    splits = not code_of(part.module).names.isdisjoint(
        {"transpose", "permute", "einsum", "mT", "scaled_dot_product_attention"}
    )
    return [attention] if by_name or (attention.qkv and splits) else []
