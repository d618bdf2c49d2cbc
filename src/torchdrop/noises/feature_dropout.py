"""UniDrop's feature dropout (Wu et al., 2021)."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, field
from functools import partial

from torch import Tensor, nn

from torchdrop.engine import masks
from torchdrop.engine.anatomy import Anatomy
from torchdrop.engine.anatomy.attention import Attention
from torchdrop.engine.anatomy.own_noise import Knob
from torchdrop.engine.anatomy.parts import Part, named
from torchdrop.engine.method.noise import Noise
from torchdrop.engine.method.rates import Rate, check_rate, peak
from torchdrop.engine.method.sites import OutputSite, ReplacingSite, Site
from torchdrop.engine.stage import Stage
from torchdrop.errors import TorchdropError

_POSITIONS = {
    "attention": "attention weights",
    "activation": "feed-forward activation",
    "qkv": "query, key and value projections",
    "output": "last linear layer",
}


@dataclass(eq=False)
class _WeightsSite(Site):
    """Drops attention weights, right after the softmax."""

    acts_at_zero = True

    def install(self, stage: Stage, rate: float) -> None:
        stage.scope(self.part.module, attends=True).attention_rate = partial(self._fire, rate)

    def _fire(self, rate: float) -> float:
        self.fired = True
        return rate


@dataclass(eq=False)
class _KernelSite(Site):
    """Sets the rate that a model hands to a fused attention kernel, such as FlashAttention."""

    knob: Knob = field(kw_only=True)

    acts_at_zero = True

    def install(self, stage: Stage, rate: float) -> None:
        self.fired = True
        stage.assign(self.knob.store, self.knob.key, rate)


@dataclass(eq=False)
class _ProjectionsSite(Site):
    """Drops from Q, K and V where attention calls ``F.linear`` and not its projection modules."""

    attention: Attention = field(kw_only=True)

    def install(self, stage: Stage, rate: float) -> None:
        stage.scope(self.part.module, attends=True).on_linear = partial(self._drop, rate)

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


def _own_attention_rate(anatomy: Anatomy, attention: Attention) -> Knob | None:
    """The model's own rate for attention weights, going by its name."""
    inside = set(attention.part.walk())
    rates = {
        knob.path[len(attention.part.path) :]: knob
        for knob in anatomy.own.knobs
        if knob.part in inside and knob.elementwise
    }
    likely = [name for name in rates if not named(r"resid|proj|[._]out|hidden|pos|lora", name)]
    certain = [name for name in likely if named("att", name)]
    return rates[(certain or likely)[0]] if likely else None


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

    _needs = "attention, feed-forward block or linear head"

    def __post_init__(self) -> None:
        super().__post_init__()
        for position in _POSITIONS:
            check_rate("FeatureDropout", position, self._rate_at(position))

    def _rate_at(self, position: str) -> Rate:
        rate = getattr(self, position)
        return self.p if rate is None else rate

    def _find(self, anatomy: Anatomy) -> list[Site]:
        sites = [site for found in anatomy.attentions for site in self._within(anatomy, found)]
        for layer in anatomy.layers or anatomy.lone_layer:
            rate = self._rate_at("activation")
            own = tuple(
                knob
                for knob in anatomy.own.knobs
                if named(r"(act|activation|relu)_drop", knob.path)
                and knob.part in layer.part.walk()
            )
            contractions = [part for part in layer.contractions if part is not anatomy.head]
            sites += [ReplacingSite("activation", p, rate, silences=own) for p in contractions]
            sites += [
                OutputSite("activation", p, rate, via=via) for p, via in layer.expert_activations
            ]
        if anatomy.head is not None:
            sites.append(ReplacingSite("output", anatomy.head, self._rate_at("output")))
        return sites

    def _within(self, anatomy: Anatomy, attention: Attention) -> Iterator[Site]:
        part, rate = attention.part, self._rate_at("attention")
        own = _own_attention_rate(anatomy, attention)
        covers = (part.path, own.path) if own else (part.path,)
        if attention.kernel is None:
            yield _WeightsSite("attention", part, rate, covers=covers)
        elif own is not None:
            yield _KernelSite("attention", part, rate, covers=covers, knob=own)
        if not attention.is_functional:
            yield from (OutputSite("qkv", linear, self._rate_at("qkv")) for linear in attention.qkv)
        elif attention.qkv or isinstance(part.module, nn.MultiheadAttention):
            yield _ProjectionsSite("qkv", part, self._rate_at("qkv"), attention=attention)

    def _at(self, anatomy: Anatomy, part: Part) -> list[Site]:
        return [OutputSite("activation", part, self._rate_at("activation"))]

    def _caveat(self, anatomy: Anatomy, sites: list[Site]) -> str | None:
        narrowed = self.target is not None or self.exclude is not None
        found = {site.kind for site in sites}
        missing = [name for name in _POSITIONS if name not in found and peak(self._rate_at(name))]
        asked = [name for name in missing if getattr(self, name) is not None]
        if asked:
            raise TorchdropError(
                f"FeatureDropout was given {asked[0]}=, but found no {_POSITIONS[asked[0]]} in "
                f"{anatomy.name}. Leave that argument out, or use Dropout(p, target=...)."
            )
        if not missing or narrowed:
            return None
        return (
            f"Feature dropout found no {' and no '.join(_POSITIONS[name] for name in missing)} in "
            f"{anatomy.name}, and acts at its other positions only. To accept that, use "
            f"FeatureDropout({', '.join(f'{name}=0' for name in missing)}). To add a place, "
            "use Dropout(p, target=...)."
        )
