"""Sees the dropouts of a dry run: torch's own, and masks that the model draws by hand."""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchdrop.engine.anatomy.own_noise import MASK_DRAWS
from torchdrop.engine.patching.intercept import DROPOUTS, ELEMENTWISE_DROPOUTS, sdpa_arguments
from torchdrop.engine.tensors import tensors_in

_CASTS = ("to", "type_as", "expand_as", "view_as")


class NoiseCalls(TorchFunctionMode):
    """Skips torch's dropouts, and notes what noise the code asked for.

    Attributes:
        rates: The rate of each of torch's dropouts, and whether that was element-wise.
        masks: For each hand-made mask with an element for each activation, the numbers that went
            into it, such as its threshold.
    """

    def __init__(self) -> None:
        super().__init__()
        self.rates: set[tuple[float, bool]] = set()
        self.masks: list[set[float]] = []
        self._drawn: dict[int, tuple[Tensor, set[float]]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in DROPOUTS:
            p = args[1] if len(args) > 1 else kwargs.get("p", 0.5)
            is_on = args[2] if len(args) > 2 else kwargs.get("training", kwargs.get("train", True))
            if is_on and p:
                self.rates.add((float(p), func in ELEMENTWISE_DROPOUTS))
            return args[0]
        if func is F.scaled_dot_product_attention:
            call = sdpa_arguments(args, kwargs)
            if p := call.pop("dropout_p", 0):
                self.rates.add((float(p), True))
            return func(**call)
        name = getattr(func, "__name__", "")
        inputs = tensors_in([args, kwargs])[: 1 if name in _CASTS else None]
        numbers = {value for value in (*args, *kwargs.values()) if type(value) is float}
        if name.startswith("bernoulli") and not numbers and inputs[-1].numel():
            numbers = {float(inputs[-1].flatten()[0])}
        result = func(*args, **kwargs)
        if isinstance(result, Tensor):
            self._follow(name, inputs, numbers, result)
        return result

    def _follow(self, name: str, inputs: list[Tensor], numbers: set[float], result: Tensor) -> None:
        drawn = [self._drawn[id(x)] for x in inputs if id(x) in self._drawn]
        numbers = numbers.union(*(earlier for _, earlier in drawn))
        others = [x for x in inputs if id(x) not in self._drawn and x.ndim]
        if name in MASK_DRAWS or (drawn and not others):
            self._drawn[id(result)] = (result, numbers)
        elif drawn and name.strip("_").removeprefix("i") in ("mul", "rmul", "masked_fill", "where"):
            mask = drawn[0][0]
            if any(x.is_floating_point() and x.shape == mask.shape for x in others):
                self.masks.append(numbers)
