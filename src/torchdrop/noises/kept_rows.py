"""Runs a layer's residual branches on only the rows that DropPath keeps.

A branch ends at DropPath's site. Where it starts is hidden in the layer's code, so the layer's
first call tries each module before that end, on three rows of which one is NaN. A start is right
if the NaN reaches that row of the branch's end, and nothing else.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchdrop.extend import Layer, Part, Patch, Site, masks, tensors
from torchdrop.noises.examples import packed_starts

KEPT_ROWS = "computes kept rows"
_DEVICES = ("cpu", "cuda", "mps", "xpu")
"""Those that run a new shape without compiling it."""
_OBSTACLES = {
    r"(?<!Frozen)BatchNorm": "BatchNorm mixes the rows",
    r"(Experts?|Router|Gating|Mo[eE](Block)?)\b": "a router counts all rows",
    r"Checkpoint(?!ingLayer)": "it holds a checkpoint",
}
_TRIAL_ROWS, _TRIAL_KEPT = 3, [0, 2]

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Starts = dict[nn.Module, Site]
"""The module at which each branch starts, and the site at which it ends."""


def obstacle(parts: list[Part]) -> str | None:
    """Why these modules must see every row, if their classes show a reason."""
    names = " ".join(part.class_name for part in parts)
    if any(part.mentions("checkpoint") for part in parts):
        names += " Checkpoint"
    return next((why for kind, why in _OBSTACLES.items() if re.search(kind, names)), None)


def _map(change: Callable[[Any], Any], value: Any) -> Any:
    return type(value)(_map(change, item) for item in value) if _is_list(value) else change(value)


def _is_list(value: Any) -> bool:
    return type(value) in (tuple, list)


def _changed(change: Callable[[Any], Any], args: Any, kwargs: Any) -> Arguments:
    return _map(change, args), {name: _map(change, value) for name, value in kwargs.items()}


def _leaves(value: Any) -> list[Any]:
    return [leaf for item in value for leaf in _leaves(item)] if _is_list(value) else [value]


def _has_rows(value: Any, size: int) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0 and len(value) == size


def _can_change_shape(x: Tensor) -> bool:
    """False in a compiled, traced or captured graph, which would keep one draw for ever."""
    return masks.is_plain(x) and x.device.type in _DEVICES


def _is_watched(part: Part, trusts_hooks: bool) -> bool:
    """Whether a hook may need every row. transformers' own act only if outputs are asked for."""
    if trusts_hooks and (part.features or part.is_convolution) and not part.has_backward_hooks:
        return False  # a profiler's or a pruner's, which has no use for the dropped rows
    return any(not getattr(h, "__module__", "").startswith("transformers.") for h in part.hooks)


@dataclass
class _Call:
    """One call of a layer.

    Args:
        by_row: The layer's other arguments that have a row for each example, such as its mask.
    """

    size: int
    by_row: list[Tensor]
    starts: Starts
    rates: dict[Site, float]
    kept: Tensor | None = field(default=None, init=False)
    scale: float | None = field(default=None, init=False)
    """The factor on the kept rows, while a branch is under way."""

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> Arguments:
        """Return the arguments for a module of the layer."""
        wanted = self.by_row
        if module in self.starts and (found := tensors.main_input(args, kwargs)):
            self._draw(self.rates[self.starts[module]], found[1].device)
            wanted = [found[1], *wanted]
        if self.kept is None or not wanted:
            return args, kwargs
        taken: dict[int, Tensor] = {}  # so that attention(x, x, x) still sees one tensor

        def take(value: Any) -> Any:
            if id(value) not in taken and any(value is x for x in wanted):
                taken[id(value)] = self._take(value)
            return taken.get(id(value), value)

        return _changed(take, args, kwargs)

    def _draw(self, rate: float, device: torch.device) -> None:
        # On the CPU, since counting the rows on another device would wait for it.
        kept = masks.bernoulli([self.size], 1 - rate, torch.device("cpu")).nonzero().flatten()
        self.scale = 1 / (1 - rate) if len(kept) else 0.0
        if not len(kept):  # one row runs all the same, since DDP waits for every gradient
            kept = kept.new_zeros(1)
        self.kept = None if len(kept) == self.size else kept.to(device, non_blocking=True)

    def _take(self, x: Tensor) -> Tensor:
        assert self.kept is not None
        return x.index_select(0, self.kept.to(x.device))

    def leave(self, site: Site, x: Tensor) -> Tensor | None:
        """Return a branch's result for all rows, or None if it ran on all and is still to mask."""
        kept, scale, self.kept, self.scale = self.kept, self.scale, None, None
        if scale is None:
            return None
        if kept is None:
            return x * scale
        shape = (self.size, *x.shape[1:])
        rows = torch.empty_permuted(shape, x.dim_order(), dtype=x.dtype, device=x.device).zero_()
        return rows.index_add_(0, kept.to(x.device), x, alpha=scale)


@dataclass
class _Trial(_Call):
    """A call on three rows. It logs what runs, and follows a NaN through the branch in question."""

    branches: list[tuple[Site, torch.Size, list[nn.Module]]] = field(default_factory=list)
    """Each branch's end, the shape there, and the modules called since the branch before."""
    since_end: list[nn.Module] = field(default_factory=list)
    is_independent: bool = False

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> Arguments:
        self.since_end.append(module)
        return super().enter(module, args, kwargs)

    def _draw(self, rate: float, device: torch.device) -> None:
        self.kept, self.scale = torch.tensor(_TRIAL_KEPT, device=device), 1.0

    def _take(self, x: Tensor) -> Tensor:
        x = super()._take(x)
        if x.is_floating_point():
            x[0] = torch.nan
        return x

    def leave(self, site: Site, x: Tensor) -> Tensor:
        if self.kept is not None:
            self.is_independent = x.isnan().flatten(1).any(1).tolist() == [True, False]
            whole = super().leave(site, x.nan_to_num())
            assert whole is not None
            x = whole
        self.branches.append((site, x.shape, self.since_end))
        self.since_end = []
        return x


class KeptRows:
    """Runs the branches of one layer on the kept rows, wherever a trial has shown that to be exact.

    Attributes:
        call: The layer's call that is under way, if its branches may skip rows.
    """

    def __init__(self, layer: Layer, trusts_hooks: bool) -> None:
        self.call: _Call | None = None
        self._layer, self._trusts_hooks = layer, trusts_hooks
        self._parts = {part.module: part for part in layer.part.walk() if part is not layer.part}
        self._attentions = {attention.part.module for attention in layer.attentions}
        self._plans: dict[tuple[Any, ...], tuple[Starts, bool]] = {}
        """For each form of arguments: the starts, and whether the others have rows to take."""

    def install(self, patch: Patch, site: Site, rate: float) -> None:
        key = f"kept rows of {self._layer.part.path}"
        if key not in patch.notes:
            rates = patch.notes[key] = {}
            module = self._layer.part.module
            patch.wrap(module, partial(self._run_layer, patch, rates))
            if "_gradient_checkpointing_func" in vars(module):  # transformers' own checkpoint
                patch.wrap(module, self._run_checkpoint, method="_gradient_checkpointing_func")
            for inner in self._parts:
                patch.wrap(inner, partial(self._run_part, inner))
        patch.notes[key][site] = rate

    def _run_part(self, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.call is not None:
            args, kwargs = self.call.enter(module, args, kwargs)
        return forward(*args, **kwargs)

    def _run(self, call: _Call | None, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        before = self.call
        try:
            self.call = call
            return forward(*args, **kwargs)
        finally:
            self.call = before

    def _run_checkpoint(self, checkpoint: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = self.call
        if call is None:
            return checkpoint(function, *args, **kwargs)
        by_row = [any(arg is x for x in call.by_row) for arg in args]

        def run(*given: Any) -> Any:
            # A re-entrant checkpoint hands over copies of the tensors.
            copies = [x for x, has_rows in zip(given, by_row, strict=True) if has_rows]
            return self._run(replace(call, by_row=call.by_row + copies), function, *given)

        return checkpoint(run, *args, **kwargs)

    def _run_layer(
        self, patch: Patch, rates: dict[Site, float], forward: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        found = tensors.main_input(args, kwargs)
        if found is None or not _can_change_shape(x := found[1]):
            return forward(*args, **kwargs)
        leaves = _leaves([args, *kwargs.values()])
        if why := self._why_all_rows(patch, x, leaves):
            # An epoch's last batch may have one row, which says nothing of the other batches.
            for site in rates if len(x) > 1 or not self._plans else ():
                site.note = f"masks: {why}"
            return forward(*args, **kwargs)
        by_row = [leaf for leaf in leaves if _has_rows(leaf, len(x)) and leaf is not x]
        forms = [(type(leaf), getattr(leaf, "ndim", 0), _has_rows(leaf, len(x))) for leaf in leaves]
        key = (*rates, *kwargs, *forms)
        if key not in self._plans:
            find = partial(self._find_starts, patch, rates, (args, kwargs))
            starts = find([x, *by_row])
            # A table of positions may be as long as the batch by chance.
            self._plans[key] = (starts, True) if starts or not by_row else (find([x]), False)
        starts, has_rows = self._plans[key]
        for site in rates:
            site.note = KEPT_ROWS if site in starts.values() else "masks: its rows cannot run apart"
        call = _Call(len(x), by_row if has_rows else [], starts, rates)
        return self._run(call, forward, *args, **kwargs)

    def _why_all_rows(self, patch: Patch, x: Tensor, leaves: list[Any]) -> str | None:
        if len(x) < 2:
            return "a batch has one row"
        if packed_starts(x, patch) is not None:
            return "a row may pack several examples"
        plain = (Tensor, torch.Size, int, float, str, type(None))
        if not all(isinstance(leaf, plain) or tensors.is_cache(leaf) for leaf in leaves):
            return "the layer takes an object that it may write to"
        configs = [vars(part.module).get("config") for part in self._layer.part.ancestors()]
        if patch.inputs.get("output_attentions") or any(
            getattr(config, "output_attentions", False) for config in configs
        ):
            return "attention weights were asked for"
        is_watched = any(_is_watched(part, self._trusts_hooks) for part in self._parts.values())
        return "a hook reads all rows" if is_watched else None

    def _find_starts(
        self, patch: Patch, rates: dict[Site, float], arguments: Arguments, by_row: list[Tensor]
    ) -> Starts:
        """Return the earliest start of each branch at which its rows can run apart.

        Args:
            by_row: The arguments that have a row for each example, the main input first.
        """
        run = partial(self._trial, patch, rates, arguments, by_row)
        if (whole := run({})) is None:
            return {}
        trial, shapes = whole
        calls = Counter(m for _, _, modules in trial.branches for m in modules)
        calls.update(trial.since_end)
        has_cache = any(map(tensors.is_cache, _leaves([arguments[0], *arguments[1].values()])))
        feed_forward = {part.module for part in self._layer.feed_forward_outputs}
        starts = {}
        for site, _, modules in trial.branches:
            for index, start in enumerate(modules):
                span = modules[index:]
                if calls[start] > 1 or not self._is_worth_trying(span, site):
                    continue
                # A cache needs every row's keys.
                if has_cache and (self._attentions & {*span} or not feed_forward & {*span}):
                    continue
                tried = run({start: site})
                if tried and tried[0].is_independent and tried[1] == shapes:
                    starts[start] = site
                    break
        return starts

    def _is_worth_trying(self, span: list[nn.Module], site: Site) -> bool:
        parts = [self._parts[module] for module in span]
        heavy = [p for p in parts if (p.features or p.is_convolution) and p is not site.part]
        return bool(heavy or self._attentions & {*span}) and obstacle(parts) is None

    def _trial(
        self,
        patch: Patch,
        rates: dict[Site, float],
        arguments: Arguments,
        by_row: list[Tensor],
        starts: Starts,
    ) -> tuple[_Trial, list[torch.Size]] | None:
        """Return a trial and the shapes that it gave, or None if it failed or let a NaN out."""
        module, rows = self._layer.part.module, torch.arange(_TRIAL_ROWS) % len(by_row[0])
        with patch.dry_run(module, isolated=True):
            copies = {id(x): x.index_select(0, rows.to(x.device)) for x in by_row}
            args, kwargs = _changed(
                lambda value: None if tensors.is_cache(value) else copies.get(id(value), value),
                *arguments,
            )
            trial = _Trial(_TRIAL_ROWS, list(copies.values())[1:], starts, rates)
            try:  # past the other sites on the layer, one of which might skip it
                output = self._run(trial, type(module).forward, module, *args, **kwargs)
            except Exception:  # most wrong starts end in a mismatch of shapes
                return None
            outputs = tensors.tensors_in(output)
            if any(
                x.is_floating_point() and x.isnan().any() for x in (*outputs, *module.buffers())
            ):
                return None
        return trial, [*(shape for _, shape, _ in trial.branches), *(x.shape for x in outputs)]
