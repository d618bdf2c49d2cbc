"""One batch: the arguments that each pass gets, and the loss that each pass's output holds."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from torchdrop.engine.anatomy.view import ModelView
from torchdrop.engine.loss import embeddings, fused_head, outputs
from torchdrop.engine.loss.labels import IGNORED, LabelReader, call_loss_fn
from torchdrop.engine.method.result import Result
from torchdrop.engine.patching.patch import Inputs, Patch
from torchdrop.engine.recording import refuse_recording
from torchdrop.engine.tensors import is_cache, tensors_in
from torchdrop.engine.torch_internals import fixed_when_compiled, graph_below, inlined_or_eager
from torchdrop.errors import TorchdropError

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_ITEMS = "num_items_in_batch"
"""The argument by which Trainer tells a model how many labels its gradient accumulation spans."""


@cache
def _names_in(forward: Callable[..., Any]) -> tuple[str, ...]:
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    return tuple(
        p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
    )


@fixed_when_compiled
def _positional_names(model: nn.Module) -> tuple[str, ...]:
    return _names_in(type(model).forward)


def for_loss_fn(model: nn.Module) -> tuple[str, ...]:
    """The names of the arguments that go to ``loss_fn``, and not to the model."""
    # Outside transformers, a model that names labels may need them, as ArcFace does.
    is_transformers = getattr(getattr(model, "config", None), "model_type", None) is not None
    needs_labels = not is_transformers and "labels" in _positional_names(model)
    return ("shift_labels", _ITEMS) if needs_labels else ("labels", "shift_labels", _ITEMS)


def _copies(inputs: Inputs) -> Inputs:
    """Copies of the tensors, the dicts and the batch objects among some arguments."""
    copies: Inputs = {}
    for name, value in inputs.items():
        if isinstance(value, Tensor):
            if name != _ITEMS:
                copies[name] = value.clone()
        elif type(value) is dict:
            copies[name] = value | _copies(value)
        elif not callable(value) and hasattr(value, "__dict__") and not is_cache(value):
            copies |= {name: copy.copy(value)} if tensors_in(vars(value)) else {}
    return copies


def _trains_the_head(loss: Tensor, logits: Tensor) -> bool:
    """Whether the parameter nearest to the logits gets a gradient from the loss."""
    nearest = next((node for node in graph_below([logits]) if hasattr(node, "variable")), None)
    return nearest is None or nearest in graph_below([loss])


def _is_near_top(leaf: Tensor, loss: Tensor, depth: int = 6) -> bool:
    """Whether ``leaf`` enters in the last few operations that made ``loss``."""
    nodes: list[Any] = [loss.grad_fn]
    for _ in range(depth):
        nodes = [below for node in nodes if node is not None for below, _ in node.next_functions]
        if any(getattr(node, "variable", None) is leaf for node in nodes):
            return True
    return False


class Batch:
    """The arguments of one call of the model.

    Args:
        regularizes: Whether an objective will run several passes on it, and compare them.
        needs_logits: Whether that objective reads more than their losses.

    Attributes:
        given: The arguments, by name.
        has_cache: Whether one of them is a key-value cache.
        scale: What turns a mean loss into the model's own scale, under gradient accumulation.
    """

    def __init__(
        self,
        view: ModelView,
        labels: LabelReader,
        arguments: Arguments,
        regularizes: bool,
        needs_logits: bool,
    ) -> None:
        self._view, self._labels, self.regularizes = view, labels, regularizes
        args, kwargs = arguments
        names = _positional_names(view.root.module)
        self._positional = [*names, *map(str, range(len(names), len(args)))][: len(args)]
        self.given = dict(zip(self._positional, args, strict=True)) | kwargs
        self._needs_logits = regularizes and needs_logits
        self._is_unfused = bool(kwargs.get(fused_head.FLAG)) and (
            self._needs_logits or labels.loss_fn is not None
        )
        if self._is_unfused:
            self.given = fused_head.plain_arguments(self.given)
        self._inputs = self.given if labels.loss_fn is None else self._without_labels()
        self.uses_loss_fn = labels.loss_fn is not None and self.given.get("labels") is not None
        others = [value for value in self.given.values() if not isinstance(value, Tensor)]
        self.has_cache = any(map(is_cache, others))
        self.scale: Tensor | float = 1.0
        self._items_probe: Tensor | None = None
        self._notes: dict[str, Any] = {}
        self._earlier: tuple[Result, torch.Size | None] | None = None

    def _without_labels(self) -> Inputs:
        """The arguments, less those that are meant for ``loss_fn``."""
        view, inputs, labels = self._view, dict(self.given), self.given.get("labels")
        for name in for_loss_fn(view.root.module):
            inputs.pop(name, None)
        if (
            view.is_encoder_decoder
            and labels is not None
            and inputs.get("decoder_input_ids") is None
        ):
            prepare = getattr(view.task_model, "prepare_decoder_input_ids_from_labels", None)
            inputs |= {"decoder_input_ids": prepare(labels)} if prepare else {"labels": labels}
        return inputs

    @inlined_or_eager
    def arguments(self, patch: Patch | None, *, in_step: bool) -> Arguments:
        """The arguments for one pass, with the changes that its noises make."""
        inputs = self._inputs
        if self.regularizes:  # a model may write to its input, or pop the labels from a dict
            inputs = inputs | _copies(inputs)
        if patch is not None:
            for rewrite in patch.input_rewrites:
                inputs = inputs | rewrite(inputs)
            patch.inputs = inputs
            self._notes = patch.notes
        self._items_probe = None
        if in_step and inputs.get(_ITEMS) is not None and self._labels.divides_by_items is None:
            refuse_recording(f"An eager step must first show how the model uses {_ITEMS}.")
            if torch.is_grad_enabled():  # the graph will show whether the model divides by it
                self._items_probe = torch.as_tensor(inputs[_ITEMS]).float().clone().requires_grad_()
                inputs = inputs | {_ITEMS: self._items_probe}
            elif self.regularizes:
                inputs = inputs | {_ITEMS: None}
        kwargs, args = dict(inputs), []
        for name in self._positional:
            args.append(kwargs.pop(name, None))
        return tuple(args), kwargs

    @inlined_or_eager
    def with_loss(self, output: Any) -> Any:
        """The output of a pass outside a step, with the loss of ``loss_fn`` if there is one."""
        if not self.uses_loss_fn:
            return output
        loss, logits, _ = self._call_loss_fn(output)
        return self._as_asked(
            outputs.add_loss(output, loss * self.scale, logits), loss * self.scale
        )

    def with_step_loss(self, output: Any, mean: Tensor) -> Any:
        """The output of a step, with the step's loss in place of the model's."""
        loss = mean * self.scale
        if self._is_unfused:
            return self._as_asked(output, loss)
        if embeddings.is_loss_in_parts(self._view, output):
            return embeddings.with_regularizer(output, loss)
        if fused_head.is_output(output):
            return fused_head.replace_loss(output, loss)
        return outputs.replace_loss(output, loss)

    def _as_asked(self, output: Any, loss: Tensor) -> Any:
        if not self._is_unfused:
            return output
        targets = self._labels.targets(self._view, self.given, output["logits"])
        assert targets is not None
        return fused_head.imitate(output, targets, loss, holds_aux_loss=not self.uses_loss_fn)

    @inlined_or_eager
    def read(self, output: Any) -> tuple[Any, Result | None]:
        """A training pass's output with a loss in it, and its result as a mean over the batch."""
        labels, view = self._labels, self._view
        if self.uses_loss_fn:
            mean, logits, targets = self._call_loss_fn(output)
            return outputs.add_loss(output, mean, logits), self._result(mean, logits, targets)
        if view.embedder is not None:
            output = embeddings.renewed(output)
            if own := embeddings.result_of(output, self._notes):
                return output, own
        loss = outputs.loss_of(output)
        if loss is None or self._is_auxiliary(output, loss):
            return output, None
        if self._items_probe is not None:
            labels.divides_by_items = _is_near_top(self._items_probe, loss)
        scaled = bool(labels.divides_by_items) and self.given.get(_ITEMS) is not None
        if not scaled and not self.regularizes:
            return output, Result(loss.mean())
        return output, self._own_result(loss, outputs.logits_of(output, view.head_width), scaled)

    def _own_result(self, loss: Tensor, logits: Tensor | None, scaled: bool) -> Result:
        def mean_loss(targets: Tensor | None) -> Tensor:
            return loss / self._share_of_items(targets) if scaled else loss

        targets = self._labels.targets(self._view, self.given, logits, mean_loss)
        self.scale = self._share_of_items(targets) if scaled else 1.0
        return self._result(mean_loss(targets), logits, targets)

    def _result(self, mean: Tensor, logits: Tensor | None, targets: Tensor | None) -> Result:
        if not self.regularizes:
            return Result(mean)
        earlier, shape = self._earlier, getattr(logits, "shape", None)
        if earlier is not None and shape == earlier[1]:  # the labels are those of every pass
            return replace(earlier[0], loss=mean, logits=logits)
        result = self._labels.result(self._view, mean, logits, targets)
        name = "decoder_attention_mask" if self._view.is_encoder_decoder else "attention_mask"
        mask = self.given.get(name)
        if isinstance(mask, Tensor) and result.mask is not None and mask.shape == result.mask.shape:
            result.attention_mask = mask
        if result.logits is logits:
            self._earlier = (replace(result, loss=mean.detach(), logits=None), shape)
        return result

    def _call_loss_fn(self, output: Any) -> tuple[Tensor, Tensor, Tensor]:
        """The mean loss, the logits and the targets."""
        logits = outputs.logits_of(output, self._view.head_width)
        if logits is None:
            raise TorchdropError(
                f"loss_fn= needs logits, but {self._view.name} returned a "
                f"{type(output).__name__} without them. Use handle.loss(...) for such a model."
            )
        targets = self._labels.targets(self._view, self.given, logits)
        if targets is None or self._labels.loss_fn is None:
            raise TorchdropError("labels= must be a tensor. For other targets, use handle.loss().")
        if _ITEMS in self.given:
            self.scale = self._share_of_items(targets)
        return call_loss_fn(self._labels.loss_fn, logits, targets), logits, targets

    def _share_of_items(self, targets: Tensor | None) -> Tensor | float:
        """This batch's share of the labels that gradient accumulation sums over."""
        items = self.given.get(_ITEMS)
        if items is None or targets is None:
            return 1.0
        count = (targets != IGNORED).sum().clamp(min=1)
        return count / (items.to(count.device) if isinstance(items, Tensor) else items)

    def _is_auxiliary(self, output: Any, loss: Tensor) -> bool:
        """Whether the unnamed scalar in a tuple is a side term, such as a router's balance."""
        if type(output) is not tuple or not loss.requires_grad or self._labels.tuple_holds_loss:
            return False
        logits = outputs.logits_of(output, self._view.head_width)
        self._labels.tuple_holds_loss = logits is None or _trains_the_head(loss, logits)
        return not self._labels.tuple_holds_loss
