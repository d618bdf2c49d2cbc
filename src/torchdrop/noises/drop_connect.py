"""DropConnect (Wan et al., 2013)."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize

from torchdrop.engine import masks
from torchdrop.engine.anatomy import Anatomy
from torchdrop.engine.anatomy.code import code_of
from torchdrop.engine.anatomy.parts import CONVOLUTIONS, Part
from torchdrop.engine.method.noise import Noise
from torchdrop.engine.method.rates import Rate
from torchdrop.engine.method.sites import Site
from torchdrop.engine.stage import Assignments, Stage


@dataclass(eq=False)
class _WeightSite(Site):
    weights: list[tuple[nn.Module, str]] = field(kw_only=True)
    user: nn.Module = field(kw_only=True)
    """The module in whose call the weights are used."""

    def install(self, stage: Stage, rate: float) -> None:
        stage.wrap(self.user, partial(self.call, stage, rate))

    def call(self, stage: Stage, rate: float, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.fired = True
        # An attribute hides the parameter of its name, which so is never written to.
        made = Assignments()
        for module, name in self.weights:
            masked = masks.dropout(getattr(module, name), rate)
            if parametrize.is_parametrized(module, name):
                computed = module.get_submodule(f"parametrizations.{name}")
                made.set(vars(computed), "forward", lambda weight=masked: weight)
            else:
                made.set(module.__dict__, name, masked)
        try:
            return forward(*args, **kwargs)
        finally:
            made.undo()


def _is_linear(part: Part) -> bool:
    plain = part.features and not part.children and not isinstance(part.module, CONVOLUTIONS)
    return bool(plain) or isinstance(part.module, nn.MultiheadAttention)


def _reads_weights(part: Part) -> bool:
    """Whether a module may use its children's weights without calling them, as Mamba's does."""
    names = code_of(part.module).names
    # A checkpoint inside the call would be recomputed without the masks.
    checkpoints = "checkpoint" in names or hasattr(part.module, "gradient_checkpointing")
    return part.parent is not None and "weight" in names and not checkpoints


def _matrices(part: Part) -> list[tuple[nn.Module, str]]:
    """The weights by the names that ``forward`` reads, which pruning may have made attributes."""
    if isinstance(part.module, nn.RNNBase):
        return [(part.module, name) for name in part.module._parameters if "weight_hh" in name]
    names = ("weight", "in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")
    return [
        (inner.module, name)
        for inner in part.walk()
        for name in names
        if not inner.children or name != "weight"
        if isinstance(weight := getattr(inner.module, name, None), Tensor)
        if weight.is_floating_point() and (nn.parameter.is_lazy(weight) or weight.ndim > 1)
    ]


@dataclass(frozen=True)
class DropConnect(Noise):
    """Drop the weights of linear layers, afresh in each pass and alike for the whole batch.

    >>> handle = td.apply(model, td.DropConnect(0.1))

    ``target=`` can also name a convolution, or a recurrent layer for its hidden-to-hidden weights.
    """

    p: Rate = 0.1

    _needs = "linear layer"

    def _find(self, anatomy: Anatomy) -> list[Site]:
        return [
            site
            for part in anatomy.root.walk()
            if _is_linear(part) and not (part.parent and _is_linear(part.parent))
            for site in self._at(anatomy, part)
        ]

    def _at(self, anatomy: Anatomy, part: Part) -> list[Site]:
        weights = _matrices(part)
        user = part.parent if part.parent and _reads_weights(part.parent) else part
        return (
            [_WeightSite("weights", part, self.p, weights=weights, user=user.module)]
            if weights
            else []
        )
