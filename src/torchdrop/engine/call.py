"""One call of the model, from its arguments to the output that the caller gets."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

from torch import Tensor

from torchdrop.engine import autograd, outputs
from torchdrop.engine.labels import IGNORED, call_loss_fn
from torchdrop.engine.method.result import Result
from torchdrop.engine.stage import Inputs, Stage
from torchdrop.engine.state import State
from torchdrop.errors import TorchdropError

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
ITEMS = "num_items_in_batch"


@cache
def _positional_names(forward: Callable[..., Any]) -> list[str]:
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


class Call:
    """A call that runs the model once: in eval mode, or within a pass that is already open."""

    def __init__(self, state: State, stage: Stage | None, arguments: Arguments) -> None:
        self.state = state
        self.stage = stage
        self.anatomy = state.layout.anatomy
        args, _ = arguments
        names = _positional_names(type(state.model).forward)
        self._names = [*names, *map(str, range(len(names), len(args)))][: len(args)]
        self.given = self._by_name(arguments)
        self.inputs = self._for_model(self.given)
        self._since = autograd.graph_position()

    def _by_name(self, arguments: Arguments) -> Inputs:
        args, kwargs = arguments
        return dict(zip(self._names, args, strict=False)) | kwargs

    def _arguments(self, inputs: Inputs) -> Arguments:
        args = tuple(inputs.get(name) for name in self._names)
        return args, {name: value for name, value in inputs.items() if name not in self._names}

    def _for_model(self, given: Inputs) -> Inputs:
        """The arguments less those that are meant for ``loss_fn``."""
        if self.state.labelling.loss_fn is None:
            return given
        inputs = {k: v for k, v in given.items() if k not in ("labels", "shift_labels", ITEMS)}
        labels = given.get("labels")
        # Outside transformers, a model that names labels may need them, as ArcFace does.
        takes = "labels" in _positional_names(type(self.state.model).forward)
        if takes and "labels" in given and self.anatomy.config("model_type") is None:
            return inputs | {"labels": labels}
        decodes = self.anatomy.generates and self.anatomy.config("is_encoder_decoder")
        if decodes and labels is not None and inputs.get("decoder_input_ids") is None:
            prepare = getattr(
                self.anatomy.task_model, "prepare_decoder_input_ids_from_labels", None
            )
            inputs |= {"decoder_input_ids": prepare(labels)} if prepare else {"labels": labels}
        return inputs

    def _rewritten(self, changes: Inputs) -> Inputs:
        """``changes`` to the arguments, and those of this pass's noises."""
        if self.stage is not None:
            for rewrite in self.stage.rewrites:
                changes |= rewrite(self.inputs | changes)
            self.stage.inputs = self.inputs | changes
        return changes

    def start(self) -> Arguments:
        return self._arguments(self.inputs | self._rewritten({}))

    def advance(self, arguments: Arguments, output: Any) -> tuple[Arguments | None, Any]:
        """Take a pass's output. Return the next pass's arguments, or None and the final output."""
        if self.stage is not None:
            self.state.switch.replay_in_backward(self.stage, output, self._since)
        else:
            self.state.expect_no_training(output, self._since)
        if self.state.labelling.loss_fn is None or self.given.get("labels") is None:
            return None, output
        result, targets = self._apply_loss_fn(output)
        assert result.logits is not None
        return None, outputs.add_loss(output, result.loss * self._share(targets), result.logits)

    def abandon(self) -> None:
        """Undo what ``start`` did, after an error."""

    def _apply_loss_fn(self, output: Any) -> tuple[Result, Tensor]:
        labelling, logits = self.state.labelling, outputs.logits_of(output, self.anatomy.head_width)
        if logits is None:
            raise TorchdropError(
                f"loss_fn= needs logits, but {self.anatomy.name} returned a "
                f"{type(output).__name__} without them. Use handle.loss(...) for such a model."
            )
        targets = labelling.targets(self.anatomy, self.given, logits)
        if targets is None or labelling.loss_fn is None:
            raise TorchdropError("labels= must be a tensor. For other targets, use handle.loss().")
        return Result(call_loss_fn(labelling.loss_fn, logits, targets), logits), targets

    def _share(self, targets: Tensor | None) -> Tensor | float:
        """This batch's share of the labels that gradient accumulation sums over."""
        items = self.given.get(ITEMS)
        if items is None or targets is None:
            return 1.0
        count = (targets != IGNORED).sum().clamp(min=1)
        return count / (items.to(count.device) if isinstance(items, Tensor) else items)
