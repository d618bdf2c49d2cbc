"""DropPath, or stochastic depth (Huang et al., 2016)."""

from __future__ import annotations

import inspect
import re
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchdrop.extend import (
    BatchAxis,
    Layer,
    ModelView,
    Noise,
    Part,
    Patch,
    Rate,
    Site,
    TorchdropError,
    masks,
    refuse_recording,
    tensors,
    uncompiled,
    validate,
)
from torchdrop.noises.branch_ends import LayerGraph
from torchdrop.noises.examples import ExampleSite, Layout
from torchdrop.noises.kept_rows import KEPT_ROWS, KeptRows, obstacle

_MASKS_BY_DEFAULT = "masks: an accelerator needs skip_rows=True"


@dataclass(eq=False, kw_only=True)
class _BranchSite(ExampleSite):
    """The end of a residual branch.

    Args:
        kept_rows: What runs the branch on the kept rows. Without it, the site masks.
        caching_model: A model that builds a key-value cache unless it is told not to.
        unconfirmed: The user's own layer, until a call has shown where its branch ends.
        is_asked_to_skip: Whether it skips rows on an accelerator too.
    """

    kept_rows: KeptRows | None = None
    caching_model: nn.Module | None = None
    unconfirmed: Part | None = None
    is_asked_to_skip: bool = False

    def install(self, patch: Patch, rate: float) -> None:
        if self.unconfirmed is not None and self.examples is not None:
            self.examples.watch(patch)
            confirm = partial(self._before_layer, patch, rate)
            patch.wrap(self.unconfirmed.module, confirm, in_backward=False, outermost=True)
            # Now, so that it has its usual place among other noises on that module.
            patch.wrap(self.part.module, partial(self._unless_moved, self.part, patch, rate))
            return
        super().install(patch, rate)
        if self.kept_rows is None or patch.is_recorded:
            return
        if not (patch.is_on_cpu or self.is_asked_to_skip):
            self.note = _MASKS_BY_DEFAULT
        elif rate and self.examples and self.examples.is_first:
            self.kept_rows.install(patch, self, rate)
            if self.caching_model is not None and not patch.notes.get("without cache"):
                patch.notes["without cache"] = True
                patch.wrap(self.caching_model, _without_unused_cache)

    def _unless_moved(
        self, guess: Part, patch: Patch, rate: float, forward: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        if self.part is guess and self.unconfirmed is None:
            return self.call(patch, rate, forward, *args, **kwargs)
        return forward(*args, **kwargs)

    def _before_layer(
        self, patch: Patch, rate: float, forward: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        if self.unconfirmed is not None:
            refuse_recording(
                "DropPath finds your layers' branches in an eager step. Take one at a rate above 0."
            )
            self._confirm(patch, rate, self.unconfirmed, args, kwargs)
        return forward(*args, **kwargs)

    @uncompiled
    def _confirm(self, patch: Patch, rate: float, layer: Part, args: Any, kwargs: Any) -> None:
        """Move the site to the true end of its branch, if that is another module."""
        is_lazy = any(map(nn.parameter.is_lazy, layer.module.parameters()))
        with patch.suspended():
            end: Part | None = self.part
            # A dry run may fail where hooks gather the weights, as under FSDP.
            with suppress(Exception):
                if not (is_lazy or torch.is_inference_mode_enabled()):
                    end = LayerGraph(layer, patch, args, kwargs).end_for(self.part)
            if end is None:
                raise TorchdropError(
                    f"DropPath took {self.path!r} for the end of a residual branch of "
                    f"{layer.class_name}, which it is not. Name the module whose output is added "
                    "to the shortcut, with target=."
                )
            if end is not self.part:
                patch.wrap(end.module, partial(self.call, patch, rate))
            self.part, self.unconfirmed = end, None

    def drop_examples(self, x: Tensor, p: float, patch: Patch) -> Tensor:
        call = self.kept_rows and self.kept_rows.call
        if not call or (whole := call.leave(self, x)) is None:
            return super().drop_examples(x, p, patch)
        if x.ndim > 2:
            self.layout.batch_size = len(whole)
        return whole


class _ReplacementSite(_BranchSite):
    """Takes the place of a drop path module that the model has."""

    acts_at_zero = True

    def call(self, patch: Patch, rate: float, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.fired = True
        return args[0] if masks.is_zero(rate) else self.drop_examples(args[0], rate, patch)


def _without_unused_cache(forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A call with labels has no use for a cache, and filling one takes every row."""
    # Without a cache, transformers would read position_ids as packing.
    asks = any(kwargs.get(name) is not None for name in ("use_cache", "position_ids"))
    passes_one = len(args) > 2 or any(map(tensors.is_cache, kwargs.values()))
    if kwargs.get("labels") is not None and not (asks or passes_one):
        kwargs["use_cache"] = False
    return forward(*args, **kwargs)


def _caching_model(model: ModelView) -> nn.Module | None:
    takes_flag = "use_cache" in inspect.signature(type(model.task_model).forward).parameters
    return model.task_model if takes_flag and model.config("use_cache") else None


def _stack_of(layer: Layer) -> tuple[bool, type]:
    """Depth counts apart in a decoder, and in each tower with its own kind of config, as CLIP's."""
    configs = (vars(part.module).get("config") for part in layer.part.ancestors())
    config = next((config for config in configs if hasattr(config, "model_type")), None)
    return "decoder" in layer.part.path.lower(), type(config)


def _is_drop_path(part: Part) -> bool:
    by_class = re.search(r"DropPath|StochasticDepth", part.class_name, re.I)
    by_name = isinstance(part.module, nn.Identity) and re.search(r"drop_?path", part.name, re.I)
    return bool(by_class or by_name)


@dataclass(frozen=True)
class DropPath(Noise):
    """Drop each residual branch for each example, and scale the branches that are kept.

    >>> handle = td.apply(model, td.DropPath(0.1))

    On a CPU, a branch is computed only for the examples that keep it, in the library classes for
    which that is tested to give the same result. It replaces a drop path that the model has.

    Args:
        p: The probability that a branch is dropped.
        by_depth: Grow the rate linearly, from 0 at the first layer to ``p`` at the last.
        skip_rows: True skips rows on an accelerator too. False computes every row and then masks,
            so that shapes never change.
        batch_axis: The axis of the examples where it drops, if the first pass cannot show that.
    """

    p: Rate = 0.1
    _: KW_ONLY
    by_depth: bool = True
    skip_rows: bool | None = None
    batch_axis: int | None = None

    looks_for = "residual branch"

    def __post_init__(self) -> None:
        super().__post_init__()
        validate.choice("DropPath", "by_depth", self.by_depth, True, False)
        validate.choice("DropPath", "skip_rows", self.skip_rows, True, False, None)
        validate.axis("DropPath", "batch_axis", self.batch_axis)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"asked to skip": self.skip_rows}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # In earlier pickles True is the default, and no request.
        asked = state.pop("asked to skip", None if state.get("skip_rows", True) else False)
        vars(self).update(state, skip_rows=asked)

    def find_sites(self, model: ModelView) -> list[Site]:
        layers = [layer for layer in model.layers if layer.is_residual]
        if not model.layers:
            holders = dict.fromkeys(p.parent for p in model.root.walk() if _is_drop_path(p))
            layers = [model.as_layer(holder) for holder in holders if holder] or model.lone_layer
        sites: list[Site] = []
        for key in dict.fromkeys(map(_stack_of, layers)):
            stack = [layer for layer in layers if _stack_of(layer) == key]
            for depth, layer in enumerate(stack):
                sites += self._within(model, layer, self._depth_scale(depth, len(stack)))
        return sites

    def _depth_scale(self, depth: int, count: int) -> float:
        return depth / (count - 1) if self.by_depth and count > 1 else 1.0

    def _within(self, model: ModelView, layer: Layer, scale: float) -> list[Site]:
        layout, caching_model = Layout(), _caching_model(model)
        kept_rows = KeptRows(layer, trusts_hooks=bool(model.shortcuts))
        own = [part for part in layer.part.walk() if _is_drop_path(part)]
        is_guess = self.target is None and any(part.is_own_code for part in layer.part.walk())
        sites: list[Site] = []
        for part in own or layer.branch_outputs:
            why = self._why_masked(model, layer, part)
            site = (_ReplacementSite if own else _BranchSite)(
                "branch",
                part,
                self.p,
                scale=scale,
                note=f"masks: {why}" if why else KEPT_ROWS,
                layout=layout,
                examples=BatchAxis(model, part, "DropPath", self.batch_axis),
                kept_rows=None if why else kept_rows,
                caching_model=caching_model,
                unconfirmed=layer.part if is_guess and not own else None,
                is_asked_to_skip=bool(self.skip_rows),
            )
            sites.append(site)
        return sites

    def _why_masked(self, model: ModelView, layer: Layer, end: Part) -> str | None:
        if self.skip_rows is False:
            return "skip_rows=False"
        if self.batch_axis or model.is_time_first(end):
            return "time is the first axis"
        if layer.part is model.root:
            return "the layer is the whole model"
        ended = [attention for attention in layer.attentions if attention.output is end]
        why = obstacle([layer.part, *(ended[0].part if ended else layer.part).walk()])
        return why or model.why_no_shortcut(layer.part.walk())

    def sites_at(self, model: ModelView, part: Part) -> list[Site]:
        note = "masks: the branch's start is not known"
        examples = BatchAxis(model, part, "DropPath", self.batch_axis)
        return [ExampleSite("branch", part, self.p, note=note, examples=examples)]

    def review_sites(self, model: ModelView, sites: list[Site]) -> None:
        if self.target is not None:
            # Depth counts among the targets, so that the last of them drops at p.
            layers = {layer.part for layer in model.layers}
            homes = [next((a for a in s.part.ancestors() if a in layers), s.part) for s in sites]
            order = list(dict.fromkeys(homes))
            for site, home in zip(sites, homes, strict=True):
                site.scale = self._depth_scale(order.index(home), len(order))
