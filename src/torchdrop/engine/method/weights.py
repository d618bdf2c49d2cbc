"""Sites that act on a module's weights."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize

from torchdrop.engine.anatomy.parts import Part
from torchdrop.engine.method.sites import Site
from torchdrop.engine.patching.patch import Changes, Patch
from torchdrop.engine.torch_internals import parameters_of

_NAMES = ("weight", "in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")


def _is_quantised(module: nn.Module, weight: Tensor) -> bool:
    """Whether the elements are codes, and not weights: 8-bit floats, or a packed 4-bit column."""
    if nn.parameter.is_lazy(weight):
        return False
    is_column = weight.shape[1:] == (1,) and getattr(module, "in_features", 1) > 1
    return weight.element_size() == 1 or hasattr(weight, "quant_state") or is_column


@dataclass(eq=False)  # not frozen, which torch.compile cannot carry across a graph break
class Weight:
    """A weight matrix or kernel, by the attribute that its module reads."""

    module: nn.Module
    name: str

    @property
    def value(self) -> Tensor:
        return getattr(self.module, self.name)

    @property
    def input_axis(self) -> int:
        """The axis of the input features. transformers' ``Conv1D`` stores its matrix transposed."""
        module = self.module
        transposed = hasattr(module, "nf") or getattr(module, "transposed", False)
        return 0 if transposed or isinstance(module, nn.Embedding) else 1


@dataclass(eq=False)
class WeightSite(Site):
    """Gives a module other weights for one pass. Override ``change``.

    The parameters themselves are never written to, and gradients reach them through the change.
    """

    @cached_property
    def weights(self) -> list[Weight]:
        """The matrices and kernels in the module. Of a recurrent one, the hidden-to-hidden ones."""
        module = self.part.module
        if isinstance(module, nn.RNNBase):
            return [Weight(module, name) for name in parameters_of(module) if "weight_hh" in name]
        # By attribute, since pruning turns a parameter into one.
        return [
            Weight(inner.module, name)
            for inner in self.part.walk()
            for name in _NAMES
            if not inner.children or name != "weight"
            if isinstance(weight := getattr(inner.module, name, None), Tensor)
            if weight.is_floating_point() and (nn.parameter.is_lazy(weight) or weight.ndim > 1)
            if not _is_quantised(inner.module, weight)
        ]

    def change(self, weight: Weight, rate: float) -> Tensor:
        """Return the tensor to use in place of ``weight.value``."""
        raise NotImplementedError

    def __post_init__(self) -> None:
        self._user = self._find_user()

    def _find_user(self) -> Part:
        """The module in whose call the weights are used. Mamba's reads those of its children."""
        parent = self.part.parent
        if parent is None or parent.parent is None or not parent.mentions("weight"):
            return self.part
        # A checkpoint inside the parent's call would be recomputed without the change.
        if parent.mentions("checkpoint") or hasattr(parent.module, "gradient_checkpointing"):
            return self.part
        return parent

    def install(self, patch: Patch, rate: float) -> None:
        patch.wrap(self._user.module, partial(self._call_with_changed, self.weights, rate))

    def _call_with_changed(
        self, weights: list[Weight], rate: float, forward: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        self.fired = True
        changes = Changes()
        try:
            for weight in weights:
                module, name, changed = weight.module, weight.name, self.change(weight, rate)
                if parametrize.is_parametrized(module, name):
                    computed = module.get_submodule(f"parametrizations.{name}")
                    changes.set(vars(computed), "forward", lambda value=changed: value)
                else:  # an attribute hides the parameter of its name
                    changes.set(module.__dict__, name, changed)
            return forward(*args, **kwargs)
        finally:
            changes.undo()
