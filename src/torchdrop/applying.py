"""``td.apply`` and ``td.handle_of``."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import MISSING, dataclass, field, fields

import torch
from torch import nn

from torchdrop.engine.anatomy.view import ModelView
from torchdrop.engine.handle import Handle, handles_around, handles_in
from torchdrop.engine.loss.labels import LossFn
from torchdrop.engine.method.noise import Noise
from torchdrop.engine.method.objective import Default, Objective
from torchdrop.engine.placement import Placement
from torchdrop.engine.torch_internals import inside_compile_wrapper
from torchdrop.errors import TorchdropError, warn
from torchdrop.noises.dropout import Dropout
from torchdrop.spec import Method, built_in_methods, parse

Methods = Method | str | Sequence[Method | str]


@dataclass
class MethodSet:
    """Methods sorted into noises and one objective, with any conflicts between them."""

    noises: list[Noise] = field(default_factory=list)
    objective: Objective = field(default_factory=Default)
    problems: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, methods: Iterable[Methods]) -> MethodSet:
        chosen = cls()
        for method in methods:
            chosen._add(method)
        objective = chosen.objective
        try:
            objective.review_noises(chosen.noises)
        except TorchdropError as error:
            chosen.problems.append(str(error))
        rate = getattr(objective, "p", None)
        chosen.noises += objective.own_noises() or ([] if rate is None else [Dropout(rate)])
        return chosen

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

    def place(self, view: ModelView) -> Placement:
        return Placement(view, self.noises, self.objective)


def fitting_methods(view: ModelView) -> list[str]:
    """The built-in methods that fit a model in full, at their defaults or at a rate of 0.1."""
    names = []
    for name, cls in built_in_methods().items():
        has_default = all(f.default is not MISSING for f in fields(cls) if f.name == "p")
        method = cls() if has_default else cls(0.1)
        placement = MethodSet.of([method]).place(view)
        if placement.problems and getattr(method, "p", 0) is None:
            name, placement = f"{name}:p=0.1", MethodSet.of([cls(0.1)]).place(view)
        if not placement.problems and not placement.warnings:
            names.append(name)
    return names


def unwrapped(model: object) -> nn.Module:
    """The model inside ``torch.compile``'s wrapper, or DDP's."""
    if not isinstance(model, nn.Module):
        raise TorchdropError(f"Expected a torch.nn.Module, but got {type(model).__name__}.")
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    inner = inside_compile_wrapper(model)
    return model if inner is None else unwrapped(inner)


def apply(
    model: nn.Module,
    *methods: Methods,
    loss_fn: LossFn | None = None,
    shortcuts: bool | None = None,
) -> Handle:
    """Add noises, and at most one objective, to a model, in place.

    >>> handle = td.apply(model, td.UniDrop(), td.MoReDrop())
    >>> model(**batch).loss.backward()

    Nothing is changed unless all of it fits, and the error then lists every problem.

    Args:
        model: Any ``nn.Module``, or one inside DDP or ``torch.compile``.
        methods: Method objects, or specs such as ``"unidrop+moredrop:p=0.3"``.
        loss_fn: ``loss_fn(logits, labels)`` returns a mean loss, for a model that returns none or
            not the one wanted. Call the model as ``model(x, labels=y).loss``.
        shortcuts: Whether to compute less, by skipping DropPath's rows and by sharing modules
            between passes. By default, only for the library classes on which that is tested to be
            exact. True says that your own modules keep no state and treat each row alone.

    Returns:
        The handle, which reports metrics, turns the noise on and off, and removes the methods.

    Raises:
        TorchdropError: If a method does not fit the model, the methods do not go together, or
            the model has methods already.
    """
    model = unwrapped(model)
    if handles_in(model) or handles_around(model):
        raise TorchdropError(
            f"torchdrop is already applied to this {type(model).__name__}, to a part of it or to "
            "a model around it. Give all methods to one td.apply, or call "
            "td.handle_of(model).remove() first."
        )
    chosen = MethodSet.of(methods)
    problems = chosen.problems
    if not any(methods):
        problems.append("No method was given. Try td.apply(model, td.UniDrop()).")
    if loss_fn is not None and (not callable(loss_fn) or isinstance(loss_fn, type)):
        problems.append(
            f"loss_fn must be a function of logits and labels, such as F.cross_entropy or "
            f"nn.CrossEntropyLoss(), but is {loss_fn!r}."
        )
    if not isinstance(shortcuts, bool | None):
        problems.append(f"shortcuts must be True, False or None, but is {shortcuts!r}.")
    if isinstance(model, nn.DataParallel):
        problems.append(
            "nn.DataParallel's replicas would share one set of hooks. Apply to the model inside, "
            "and start one process for each GPU with `accelerate launch` or `torchrun`."
        )
    if isinstance(model, torch.jit.ScriptModule):
        problems.append("A TorchScript module cannot be changed. Apply to the Python model.")
        raise TorchdropError("\n".join(problems))
    placement = chosen.place(ModelView(model, shortcuts=shortcuts))
    problems += placement.problems
    if placement.lacks_sites:
        fitting = ", ".join(fitting_methods(placement.view)) or "none without target="
        problems.append(f"Methods that fit this model: {fitting}. See `torchdrop inspect`.")
    if problems:
        raise TorchdropError("\n".join(problems))
    for warning in placement.warnings:
        warn(warning)
    return Handle(placement, loss_fn)


def find_handle(model: nn.Module) -> Handle | None:
    model = unwrapped(model)
    around = [h for h in handles_around(model) if h._state.placement().view.embedder is model]
    handles = handles_in(model) or around
    if len(handles) > 1:
        raise TorchdropError(
            f"{len(handles)} parts of this {type(model).__name__} have a handle each. "
            "Pass the part whose handle you want."
        )
    return handles[0] if handles else None


def handle_of(model: nn.Module) -> Handle:
    """Return the handle of a model, of its copy, or of the model inside a wrapper such as DDP.

    Raises:
        TorchdropError: If the model has no handle, or several of its parts have one.
    """
    handle = find_handle(model)
    if handle is None:
        raise TorchdropError(
            f"This {type(model).__name__} has no handle. Call td.apply(model, ...) first."
        )
    return handle
