"""``td.apply`` and ``td.handle_of``."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import nn

from torchdrop.engine.anatomy import Anatomy
from torchdrop.engine.handle import Handle, handles_around, handles_in
from torchdrop.engine.labels import LossFn
from torchdrop.engine.layout import Layout
from torchdrop.engine.method.noise import Noise
from torchdrop.engine.method.objective import Default, NoNoise, Objective
from torchdrop.engine.watch import warn
from torchdrop.errors import TorchdropError
from torchdrop.noises.dropout import Dropout
from torchdrop.spec import Method, built_in_methods, parse

Methods = Method | str | Sequence[Method | str]


@dataclass
class Recipe:
    """Methods sorted into noises and one objective, with what is wrong with the mix."""

    noises: list[Noise] = field(default_factory=list)
    objective: Objective = field(default_factory=Default)
    problems: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, methods: Iterable[Methods]) -> Recipe:
        recipe = cls()
        for method in methods:
            recipe._add(method)
        objective, name = recipe.objective, type(recipe.objective).__name__
        if recipe.noises and isinstance(objective, NoNoise):
            recipe.problems.append("'none' turns all noise off, so it goes with no other method.")
        elif recipe.noises and objective._head_only:
            recipe.problems.append(
                f"{name} runs the backbone once, dense, so it takes no other noise. "
                "Use MoReDrop to train with noise in the backbone."
            )
        rate = getattr(objective, "p", None)
        recipe.noises += objective._noises() or ([] if rate is None else [Dropout(rate)])
        return recipe

    def _add(self, method: object) -> None:
        if isinstance(method, str):
            try:
                self._add(parse(method))
            except TorchdropError as error:
                self.problems.append(str(error))
        elif isinstance(method, list | tuple):
            for item in method:
                self._add(item)
        elif isinstance(method, Noise):
            self.noises.append(method)
        elif not isinstance(method, Objective):
            is_class = isinstance(method, type)
            self.problems.append(
                f"{method.__name__} is a class. Call it: {method.__name__}()."  # type: ignore[attr-defined]
                if is_class
                else f"{method!r} is no method. Pass one such as td.UniDrop(), or a spec string."
            )
        elif type(self.objective) is Default:
            self.objective = method
        elif type(method) is not Default:
            names = [
                type(o).__name__.replace("NoNoise", "'none'") for o in (self.objective, method)
            ]
            self.problems.append(f"{' and '.join(names)} each define the loss. Keep one of them.")

    def lay_out(self, anatomy: Anatomy) -> Layout:
        return Layout(anatomy, self.noises, self.objective)


def fitting_methods(anatomy: Anatomy) -> list[str]:
    """The built-in methods that fit a model in full, at their defaults or at a rate of 0.1."""
    names = []
    for name, cls in built_in_methods().items():
        method = cls(0.1) if cls is Dropout else cls()
        layout = Recipe.of([method]).lay_out(anatomy)
        if layout.problems and isinstance(method, Objective) and not method._head_only:
            name, layout = f"{name}:p=0.1", Recipe.of([cls(0.1)]).lay_out(anatomy)
        if not layout.problems and not layout.caveats:
            names.append(name)
    return names


def unwrapped(model: object) -> nn.Module:
    """The model inside ``torch.compile``'s wrapper, or DDP's."""
    if not isinstance(model, nn.Module):
        raise TorchdropError(f"Expected a torch.nn.Module, but got {type(model).__name__}.")
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    inner = model._modules.get("_orig_mod")
    return model if inner is None else unwrapped(inner)


def apply(model: nn.Module, *methods: Methods, loss_fn: LossFn | None = None) -> Handle:
    """Add noises, and at most one objective, to a model, in place.

    >>> handle = td.apply(model, td.UniDrop(), td.MoReDrop())
    >>> model(**batch).loss.backward()

    Nothing is changed unless all of it fits, and the error then lists every problem.

    Args:
        methods: Method objects, or specs such as ``"unidrop+moredrop:p=0.3"``.
        loss_fn: ``loss_fn(logits, labels)``, on mean scale, for a model that returns no loss or
            not the one wanted. Call the model as ``model(x, labels=y).loss``.
    """
    model = unwrapped(model)
    if handles_in(model) or handles_around(model):
        raise TorchdropError(
            f"torchdrop is already applied to this {type(model).__name__}, to a part of it or to "
            "a model around it. Give all methods to one td.apply, or call "
            "td.handle_of(model).remove() first."
        )
    recipe = Recipe.of(methods)
    problems = recipe.problems
    if not any(methods):
        problems.append("No method was given. Try td.apply(model, td.UniDrop()).")
    if loss_fn is not None and (not callable(loss_fn) or isinstance(loss_fn, type)):
        problems.append(
            f"loss_fn must be a function of logits and labels, such as F.cross_entropy or "
            f"nn.CrossEntropyLoss(), but is {loss_fn!r}."
        )
    if isinstance(model, nn.DataParallel):
        problems.append(
            "nn.DataParallel's replicas would share one set of hooks. Apply to the model inside, "
            "and start one process for each GPU with `accelerate launch` or `torchrun`."
        )
    if isinstance(model, torch.jit.ScriptModule):
        problems.append("A TorchScript module cannot be changed. Apply to the Python model.")
        raise TorchdropError("\n".join(problems))
    layout = recipe.lay_out(Anatomy(model))
    problems += layout.problems
    if layout.has_misfit:
        fitting = ", ".join(fitting_methods(layout.anatomy)) or "none without target="
        problems.append(f"Methods that fit this model: {fitting}. See `torchdrop inspect`.")
    if problems:
        raise TorchdropError("\n".join(problems))
    for caveat in layout.caveats:
        warn(caveat)
    return Handle(layout, recipe.noises, loss_fn)


def find_handle(model: nn.Module) -> Handle | None:
    handles = handles_in(unwrapped(model))
    if len(handles) > 1:
        raise TorchdropError(
            f"{len(handles)} parts of this {type(model).__name__} have a handle each. "
            "Pass the part whose handle you want."
        )
    return handles[0] if handles else None


def handle_of(model: nn.Module) -> Handle:
    """The handle of a model, of its copy, or of the model inside a wrapper such as DDP."""
    handle = find_handle(model)
    if handle is None:
        raise TorchdropError(
            f"This {type(model).__name__} has no handle. Call td.apply(model, ...) first."
        )
    return handle
