"""Reading the loss and logits from a model's output, and putting another loss in."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor

from torchdrop.engine.tensors import with_item


class Output(OrderedDict[str, Any]):
    """What a call returns under ``loss_fn=``. Read it by attribute, by key or by position."""

    def __getattr__(self, name: str) -> Any:
        if name in self:
            return self[name]
        raise AttributeError(name)

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else tuple(self.values())[key]


def _field(output: Any, name: str) -> Any:
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _loss_index(output: Any) -> int | None:
    """Where a plain tuple has its loss: first in transformers, last in many hand-written models."""
    items = output if isinstance(output, tuple | list) else ()
    scalars = [i for i, item in enumerate(items) if _is_float(item) and item.ndim == 0]
    return next((i for i in scalars if items[i].requires_grad), scalars[0] if scalars else None)


def loss_of(output: Any) -> Tensor | None:
    if isinstance(output, Tensor):
        return output if output.ndim == 0 else None
    if isinstance(loss := _field(output, "loss"), Tensor):
        return loss
    index = _loss_index(output)
    return None if index is None else output[index]


def logits_of(output: Any, width: int | None = None) -> Tensor | None:
    """In a plain tuple: the first tensor as wide as the head's output, or else the first."""
    if isinstance(output, Tensor):
        return output if output.ndim > 0 and output.is_floating_point() else None
    for name in ("logits", "prediction_logits", "out"):
        if _is_float(logits := _field(output, name)):
            return logits
    if _is_float(start := _field(output, "start_logits")):
        return torch.stack([start, _field(output, "end_logits")], dim=1)
    items = output if isinstance(output, tuple | list) else []
    tensors = [item for item in items if _is_float(item) and item.ndim > 0]
    return next((x for x in tensors if x.shape[-1] == width), tensors[0] if tensors else None)


def add_loss(output: Any, loss: Tensor, logits: Tensor) -> Any:
    """The output of a model that computed no loss, with one as its first field."""
    if not isinstance(output, Mapping):
        return Output(loss=loss, logits=logits, **({} if output is logits else {"output": output}))
    fields = {"loss": loss, "logits": logits} | {k: v for k, v in output.items() if k != "loss"}
    keeps_type = fields.keys() <= getattr(output, "__dataclass_fields__", {}).keys()
    return type(output)(**fields) if keeps_type else Output(fields)


def replace_loss(output: Any, loss: Tensor) -> Any:
    if isinstance(output, Tensor):
        return loss
    if isinstance(output, tuple | list):
        names = getattr(output, "_fields", ())
        index = names.index("loss") if "loss" in names else _loss_index(output)
        assert index is not None
        return with_item(output, index, loss)
    if isinstance(output, MutableMapping):
        output["loss"] = loss
        return output
    output = copy.copy(output)
    object.__setattr__(output, "loss", loss)
    return output
