"""Finds the axis on which the examples lie at a site, from the model's first real pass.

The examples are on the input's first axis or on its second. The pass follows one slice of each,
and that of the examples is the one that stays in a single slice from site to site.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchdrop.engine.anatomy.origin import is_own_code
from torchdrop.engine.anatomy.parts import CONTAINERS, Part
from torchdrop.engine.anatomy.view import ModelView
from torchdrop.engine.patching import masks
from torchdrop.engine.patching.dependence import Dependence, Following
from torchdrop.engine.patching.patch import Patch
from torchdrop.engine.recording import refuse_recording
from torchdrop.engine.tensors import tensors_in
from torchdrop.engine.torch_internals import uncompiled
from torchdrop.errors import TorchdropError

_PATIENCE = 20
"""The passes that wait for a site, whose layer may be skipped by chance."""


class _Place(NamedTuple):
    """Where the examples lie in a tensor."""

    axis: int
    shares: int | None = None
    """If they were flattened with another axis: 0 as the outer of the two, and 1 as the inner."""


def _place_of(marks: Tensor | None, count: int) -> _Place | None:
    """The place on which the marks are within one of ``count`` slices."""
    if marks is None or not marks.any():
        return None
    fitting = [axis for axis, size in enumerate(marks.shape) if size % count == 0]
    for axis in sorted(fitting, key=lambda axis: marks.shape[axis] != count):
        hit = marks.movedim(axis, 0).reshape(marks.shape[axis], -1).any(1)
        if len(hit) == count and hit.sum() == 1:
            return _Place(axis)
        if count > 1 and hit.view(count, -1).any(1).sum() == 1:
            return _Place(axis, 0)
        if count > 1 and hit.view(-1, count).any(0).sum() == 1:
            return _Place(axis, 1)
    return _Place(0, 0) if count == 1 else None


@dataclass(eq=False)
class BatchAxis:
    """Where the examples lie in the tensors of one site.

    The libraries' layouts are known from their structure. In the user's own code, and in an
    untested image model, the first pass shows the layout. Call ``watch`` in the site's ``install``,
    and ``split`` where it drops.

    Args:
        noise: The noise's name, for errors.
        given: The noise's ``batch_axis`` argument, which settles the matter.
    """

    model: ModelView
    part: Part
    noise: str
    given: int | None = None

    def __post_init__(self) -> None:
        holders = [self.part, *self.part.ancestors()]
        coded = (p for p in holders[1:] if not isinstance(p.module, CONTAINERS))
        self._is_own = any(p.is_own_code for p in (self.part, next(coded, self.part)))
        self.is_known = not (self._is_own or self.model.may_fold_images)
        self._presumed = _Place(int(self.model.is_time_first(self.part)))
        self._entrances = [p.module for p in holders if p.called_parts() == [p]]
        self._place: _Place | None = None
        self._input_axis, self._count, self._waited = 0, 0, 0
        self._saw_several = False

    def watch(self, patch: Patch) -> None:
        """Have the pass show the layout, unless that is settled."""
        if self.given is not None or self.is_known or patch.is_recorded:
            return
        if self._is_settled and (self._place is None or self._place.shares is None):
            return
        patch.can_be_kept = False
        trace = patch.notes.setdefault("batch axes", _Trace(patch))
        trace.add(self, self._entrances)

    @property
    def _is_settled(self) -> bool:
        return self._saw_several or self._waited >= _PATIENCE

    @property
    def is_first(self) -> bool:
        """Whether it is settled that each row of the first axis is an example."""
        if self.given is not None:
            return self.given == 0
        return (
            self._presumed == _Place(0)
            if self.is_known
            else self._saw_several and self._place == _Place(0)
        )

    def split(self, x: Tensor, patch: Patch) -> tuple[Tensor, int]:
        """Return a view in which the examples have an axis to themselves, and that axis."""
        if self.given is not None:
            if self.given >= x.ndim:
                raise self.refusal(x, f"batch_axis={self.given} is not among its axes")
            return x, self.given
        is_fixed = self._saw_several and self._place is not None and self._place.shares is None
        if patch.is_recorded and not (self.is_known or is_fixed):
            refuse_recording(
                f"{self.noise} finds the examples at {self.part.path!r} by watching an eager step. "
                f"Run one with several examples and a rate above 0, or pass batch_axis=."
            )
        trace = patch.notes.get("batch axes")
        if trace is not None and trace.followers and not self._saw_several:
            trace.observe(self, x)
        if self._place is None and self._waited >= _PATIENCE and self._is_own:
            raise self.refusal(x, "it did not run in the first passes")
        axis, shares = self._place or (self._presumed if x.ndim == 3 else _Place(0))
        if shares is None:
            return x, axis
        if x.shape[axis] % self._count:
            raise self.refusal(x, "its layout changes from call to call")
        sizes = (-1, self._count) if shares else (self._count, -1)
        return x.unflatten(axis, sizes), axis + shares

    def from_input(self, x: Tensor, patch: Patch) -> Tensor | None:
        """In the pass that shows the layout, after ``split``: what the first example reaches."""
        trace = patch.notes.get("batch axes")
        dependence = trace and trace.followers.get(self._input_axis)
        return dependence.of(x) if dependence else None

    def refusal(self, x: Tensor, cause: str) -> TorchdropError:
        return TorchdropError(
            f"{self.noise} cannot tell on which axis the examples lie at {self.part.path!r} in "
            f"{self.model.name}, where the tensor has shape {tuple(x.shape)}: {cause}. Say which "
            f"it is, as in {self.noise}(batch_axis=0)."
        )


class _Trace:
    """One pass's search, which all sites share. It starts at the outermost module that is called.

    Attributes:
        followers: By the input's axis, while a call is followed and that axis is not ruled out.
    """

    def __init__(self, patch: Patch) -> None:
        self.followers: dict[int, Dependence] = {}
        self._patch, self._sites, self._is_inside = patch, set[BatchAxis](), False
        self._wrapped: set[nn.Module] = set()
        self._sizes, self._has_feature_rows = torch.Size(), False
        self._seen: dict[BatchAxis, dict[int, _Place]] = {}

    def add(self, site: BatchAxis, entrances: list[nn.Module]) -> None:
        self._sites.add(site)
        for module in set(entrances) - self._wrapped:
            self._patch.wrap(
                module, partial(self._enter, module), in_backward=False, outermost=True
            )
        self._wrapped.update(entrances)

    def _enter(self, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        inputs = [] if self._is_inside else tensors_in([args, kwargs])
        inputs = [x for x in inputs if x.ndim and x.dtype != torch.bool]
        if not inputs:
            return forward(*args, **kwargs)
        inputs = [x for x in inputs if x.ndim > 1] or inputs
        self._is_inside = True
        try:
            if self._count_examples(module, inputs[0]):
                return self._follow(module, partial(forward, *args, **kwargs), inputs)
            return forward(*args, **kwargs)
        finally:
            self._is_inside, self.followers = False, {}

    @uncompiled
    def _count_examples(self, module: nn.Module, main: Tensor) -> bool:
        """Tell the sites how many examples the call has. Return whether it can show them more."""
        self._sizes = main.shape[: 1 if main.ndim > 3 and main.shape[1] == 1 else 2]  # grey images
        self._has_feature_rows = main.ndim == 2 and main.is_floating_point()
        inside = [site for site in self._sites if module in site._entrances]
        for site in inside:
            site._count = self._sizes[site._input_axis % len(self._sizes)]
        can_follow = masks.is_plain(main) and not main.is_meta
        return can_follow and any(
            not site._is_settled and (site._place is None or site._count > 1) for site in inside
        )

    @uncompiled
    def _follow(self, module: nn.Module, call: Any, inputs: list[Tensor]) -> Any:
        self._seen, main = {}, inputs[0]
        for axis, count in enumerate(self._sizes):
            dependence = self.followers[axis] = Dependence()
            for x in inputs:
                # A square tensor of another kind is a mask, as long as the batch by chance.
                is_mask = x.shape == (count, count) and (x.dtype, 2) != (main.dtype, main.ndim)
                if x is main or (x.ndim > 1 and x.shape[axis] == count and not is_mask):
                    dependence.mark(x.narrow(axis, 0, 1), True)
        restore = self._patch.saving(filter(is_own_code, module.modules()))
        statistics = [
            (buffer, buffer.clone())
            for buffer in module.buffers()
            if not nn.parameter.is_lazy(buffer)
        ]
        following = Following(self.followers)
        with following:
            output = call()
        floats = [x for x in tensors_in(output) if x.is_floating_point()]
        ends = [{axis: one.of(x) for axis, one in self.followers.items()} for x in floats]
        # An axis may be mixed only after the last site, as by pooling.
        self._keep(
            next(filter(None, map(self._places, [*ends, *following.recent])), self.followers)
        )
        used = [site._place for site in self._seen]
        for site in self._seen:
            self._choose(site)
            site._saw_several = site._count > 1
        for site in self._sites - self._seen.keys():
            site._waited += module in site._entrances and site._place is None
        self.followers = {}
        if used == [site._place for site in self._seen]:
            return output
        # A site dropped on the wrong axis, before anything had shown the right one.
        restore()
        for buffer, value in statistics:
            buffer.data.copy_(value)
        return call()

    def _places(self, marks_by_axis: dict[int, Tensor | None]) -> dict[int, _Place]:
        found = {a: _place_of(marks_by_axis.get(a), self._sizes[a]) for a in self.followers}
        return {axis: place for axis, place in found.items() if place is not None}

    def _keep(self, axes: Any) -> None:
        for axis in self.followers.keys() - set(axes):
            del self.followers[axis]

    def observe(self, site: BatchAxis, x: Tensor) -> None:
        """Rule out the input's axes that this tensor contradicts, and take the likeliest left."""
        marks = {axis: dependence.of(x) for axis, dependence in self.followers.items()}
        places = self._places(marks)
        unreached = [axis for axis, found in marks.items() if found is None or not found.any()]
        for axis in unreached:  # as behind a kernel of another library: then only sizes are left
            fitting = [i for i, size in enumerate(x.shape[:2]) if size == self._sizes[axis]]
            if len(fitting) == 1:
                places[axis] = _Place(fitting[0])
        if places:
            self._keep(places.keys() | unreached)
        elif site.part.is_convolution or site.part.is_map_norm or self._is_table(x):
            places = dict.fromkeys(self.followers, _Place(0))
        elif not site._is_own:
            places = dict.fromkeys(self.followers, site._presumed)
        else:
            cause = "it does not follow from the input" if unreached else "all its axes are mixed"
            raise site.refusal(x, cause)
        self._seen[site] = places
        self._choose(site)

    def _is_table(self, x: Tensor) -> bool:
        """Whether a matrix has a row for each row of a matrix of features, such as a graph's."""
        return self._has_feature_rows and x.ndim == 2 and len(x) == self._sizes[0]

    def _choose(self, site: BatchAxis) -> None:
        places = self._seen[site]
        left = [axis for axis in places if axis in self.followers] or list(places)
        # Where nothing mixes either axis, the batch is first, unless torch's own layers say not.
        by_flags = [axis for axis in left if places[axis] == site._presumed == _Place(1)]
        site._input_axis = axis = (by_flags or sorted(left))[0]
        site._place, site._count = places[axis], self._sizes[axis]
