"""UniDrop's feature dropout (Wu et al., 2021)."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, field
from functools import partial

from torch import Tensor, nn

from torchdrop.extend import (
    Attention,
    DropoutSite,
    ModelView,
    Noise,
    OutputSite,
    Part,
    Patch,
    Rate,
    RateAttribute,
    Site,
    TorchdropError,
    masks,
    peak_rate,
    validate_rate,
)

_POSITIONS = {
    "attention": "attention weights",
    "activation": "feed-forward activation",
    "qkv": "query, key and value projections",
    "output": "last linear layer",
}


@dataclass(eq=False)
class _AttentionRateSite(Site):
    """Sets the dropout rate of the attention weights, in place of the model's own."""

    acts_at_zero = True

    def install(self, patch: Patch, rate: float) -> None:
        patch.intercept(self.part.module, attention=True).attention_rate = partial(self._fire, rate)

    def _fire(self, rate: float) -> float:
        self.fired = True
        return rate


@dataclass(eq=False)
class _KernelSite(Site):
    """Sets the rate that a model hands to its attention kernel, such as FlashAttention."""

    attribute: RateAttribute = field(kw_only=True)

    acts_at_zero = True

    def install(self, patch: Patch, rate: float) -> None:
        self.fired = True
        patch.set_rate(self.attribute, rate)


@dataclass(eq=False)
class _ProjectionsSite(Site):
    """Drops from Q, K and V where attention calls ``F.linear`` and not its projection modules."""

    attention: Attention = field(kw_only=True)

    def install(self, patch: Patch, rate: float) -> None:
        patch.intercept(self.part.module, attention=True).on_linear.append(
            partial(self._drop, rate)
        )

    def _drop(self, rate: float, x: Tensor, weight: Tensor) -> Tensor:
        module = self.part.module
        if isinstance(module, nn.MultiheadAttention):
            projects = weight is not module.out_proj.weight
        else:
            projects = any(weight is part.module.weight for part in self.attention.qkv)
        if not projects:
            return x
        self.fired = True
        return masks.dropout(x, rate)


def _own_attention_rate(model: ModelView, attention: Attention) -> RateAttribute | None:
    """The model's own rate for attention weights, going by its name."""
    inside = set(attention.part.walk())
    rates = {
        own_rate.path[len(attention.part.path) :]: own_rate
        for own_rate in model.rates
        if own_rate.part in inside and own_rate.elementwise
    }
    likely = [
        name for name in rates if not re.search(r"resid|proj|[._]out|hidden|pos|lora", name, re.I)
    ]
    certain = [name for name in likely if re.search("att", name, re.I)]
    return rates[(certain or likely)[0]] if likely else None


def _hands_on_its_rate(model: ModelView, part: Part, own: RateAttribute) -> bool:
    """Whether setting the attribute is tested to equal an interception, which costs far more."""
    is_tested = model.shortcuts is None and model.why_no_shortcut([part]) is None
    is_own = isinstance(own.owner, nn.Module) and part not in model.hard_coded_dropouts
    return is_tested and is_own and part.mentions("ALL_ATTENTION_FUNCTIONS")


@dataclass(frozen=True)
class FeatureDropout(Noise):
    """Dropout at four positions of a Transformer, each at ``p`` unless given.

    >>> handle = td.apply(model, td.FeatureDropout(0.1, output=0.3))

    Where the model drops at one of them already, that rate is replaced. Its other dropout stays.

    Args:
        attention: On the attention weights, after the softmax.
        activation: After the feed-forward activation.
        qkv: On queries, keys and values, with separate masks.
        output: On the input of the last linear layer.
    """

    p: Rate = 0.1
    _: KW_ONLY
    attention: Rate | None = None
    activation: Rate | None = None
    qkv: Rate | None = None
    output: Rate | None = None

    looks_for = "attention, feed-forward block or linear head"

    def __post_init__(self) -> None:
        super().__post_init__()
        for position in _POSITIONS:
            validate_rate("FeatureDropout", position, self._rate_at(position))

    def _rate_at(self, position: str) -> Rate:
        rate = getattr(self, position)
        return self.p if rate is None else rate

    def find_sites(self, model: ModelView) -> list[Site]:
        sites = [site for found in model.attentions for site in self._within(model, found)]
        for layer in model.layers or model.lone_layer:
            rate = self._rate_at("activation")
            own = tuple(
                own_rate
                for own_rate in model.rates
                if re.search(r"(act|activation|relu)_drop", own_rate.path, re.I)
                and own_rate.part in layer.part.walk()
            )
            linears = [part for part in layer.feed_forward_outputs if part is not model.head]
            sites += [DropoutSite("activation", p, rate, replaces=own) for p in linears]
            sites += [
                OutputSite("activation", p, rate, method_name=name)
                for p, name in layer.expert_activations
            ]
        if model.head is not None:
            sites.append(DropoutSite("output", model.head, self._rate_at("output")))
        return sites

    def _within(self, model: ModelView, attention: Attention) -> Iterator[Site]:
        part, rate = attention.part, self._rate_at("attention")
        own = _own_attention_rate(model, attention)
        overrides = (part.path, own.path) if own else (part.path,)
        if attention.kernel is None and not (own and _hands_on_its_rate(model, part, own)):
            yield _AttentionRateSite("attention", part, rate, overrides=overrides)
        elif own is not None:
            yield _KernelSite("attention", part, rate, overrides=overrides, attribute=own)
        if not attention.is_functional:
            yield from (OutputSite("qkv", linear, self._rate_at("qkv")) for linear in attention.qkv)
        elif attention.qkv or isinstance(part.module, nn.MultiheadAttention):
            yield _ProjectionsSite("qkv", part, self._rate_at("qkv"), attention=attention)

    def sites_at(self, model: ModelView, part: Part) -> list[Site]:
        return [OutputSite("activation", part, self._rate_at("activation"))]

    def review_sites(self, model: ModelView, sites: list[Site]) -> str | None:
        narrowed = self.target is not None or self.exclude is not None
        found = {site.kind for site in sites}
        missing = [
            name for name in _POSITIONS if name not in found and peak_rate(self._rate_at(name))
        ]
        asked = [name for name in missing if getattr(self, name) is not None]
        if asked:
            raise TorchdropError(
                f"FeatureDropout was given {asked[0]}=, but found no {_POSITIONS[asked[0]]} in "
                f"{model.name}. Leave that argument out, or use Dropout(p, target=...)."
            )
        if not missing or narrowed or (missing == ["output"] and model.embedder is not None):
            return None
        return (
            f"Feature dropout found no {' and no '.join(_POSITIONS[name] for name in missing)} in "
            f"{model.name}, and acts at its other positions only. To accept that, use "
            f"FeatureDropout({', '.join(f'{name}=0' for name in missing)}). To add a place, "
            "use Dropout(p, target=...)."
        )
