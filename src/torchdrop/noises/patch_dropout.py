"""PatchDropout (Liu et al., 2023)."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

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
    refuse_recording,
    tensors,
    uncompiled,
    validate,
)

_USES_GRID = r"rope|rotary|rel_?pos|relative_?pos|window|attention_bias|temporal|detection_token"
_PER_PATCH = r"Segment|Depth|Detection|MaskedImage|PreTraining|Backbone|Pose|MAE|Feature\w+Net"
_EXTRA_TOKENS = r"(^|\.)(cls|class|dist|reg|register)(_tokens?|_embedding)?$"
_WAY_OUT = "TokenDropout zeroes patches, and leaves them in place."


def keep_patches(x: Tensor, extra: int, p: float, trailing: int = 0) -> Tensor:
    """Keep ``extra`` tokens at the start, some at the end, and a random ``1 - p`` of the others."""
    patches = x.shape[1] - extra - trailing
    count = max(1, round(patches * (1 - p)))
    chosen = torch.rand(len(x), patches, device=x.device).topk(count).indices.sort().values
    places = torch.arange(x.shape[1], device=x.device).expand(len(x), -1)
    index = torch.cat([places[:, :extra], chosen + extra, places[:, extra + patches :]], dim=1)
    return x.gather(1, index[..., None].expand(-1, -1, x.shape[2]))


def _unless_as_maps(method: Any, /, *args: Any, **kwargs: Any) -> Any:
    """timm would fold the kept patches onto the whole grid, and so mix them with the channels."""
    if kwargs.get("output_fmt", "NCHW") != "NLC":
        raise _needs_grid("forward_intermediates puts them back on their grid")
    return method(*args, **kwargs)


def _shapes(output: Any) -> list[tuple[int, ...]]:
    return [tuple(x.shape) for x in tensors.tensors_in(output)]


def _needs_grid(cause: str) -> TorchdropError:
    return TorchdropError(f"PatchDropout cannot remove patches: {cause}. {_WAY_OUT}")


@dataclass(eq=False, kw_only=True)
class _PatchSite(Site):
    """The input of the first layer, where each patch has its position already.

    Args:
        embedding: The module whose output shows how many of the tokens are patches.
        own: The model's own patch dropout, which this replaces.
        unchecked: In a model with the user's own code, the modules around the layer, until a call
            has shown that the outputs keep their shapes.
    """

    embedding: Part | None
    own: list[Part]
    examples: BatchAxis
    unchecked: list[Part]
    _extra: int | None = None
    _patches: int = 0
    _width: int = 0
    _trailing: int = 0

    acts_at_zero = True

    def install(self, patch: Patch, rate: float) -> None:
        for part in self.own:
            patch.set(part.module, "training", False)
        if isinstance(rate, Tensor):
            refuse_recording(
                "Under a schedule, PatchDropout changes the shapes. Give it a fixed rate."
            )
        if rate:
            if self.embedding is not None:
                patch.wrap(self.embedding.module, partial(self._count_patches, self.embedding))
            for part in self.part.ancestors():
                if hasattr(part.module, "forward_intermediates"):
                    patch.wrap(part.module, _unless_as_maps, method="forward_intermediates")
            # Outermost, so that the patches go even if LayerDrop skips this layer.
            patch.wrap(self.part.module, partial(self.call, patch, rate), outermost=True)
            self.examples.watch(patch)
            for part in self.unchecked:
                check = partial(self._check_shapes, patch, part)
                patch.wrap(part.module, check, in_backward=False, outermost=True)

    @uncompiled
    def _check_shapes(
        self, patch: Patch, part: Part, forward: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Compare the outermost call with a dry run on all patches."""
        waiting = self.unchecked
        if not waiting or any(map(is_lazy, part.module.parameters())):
            return forward(*args, **kwargs)
        wanted = None
        with patch.suspended(), patch.dry_run(part.module, isolated=True), suppress(Exception):
            wanted = _shapes(part.module.forward(*args, **kwargs))
        try:
            self.unchecked = []
            output = forward(*args, **kwargs)
        except (RuntimeError, IndexError, ValueError, AssertionError) as error:
            if wanted is None or isinstance(error, torch.OutOfMemoryError):
                raise
            raise _needs_grid(f"{part.class_name} then fails with {error!r}") from error
        finally:
            self.unchecked = waiting
        got = _shapes(output)
        if (
            wanted is None
            or len(got) != len(wanted)
            or not all(map(self._is_harmless, got, wanted))
        ):
            others = f"in place of {wanted}" if wanted else "and no dry run could confirm them"
            raise _needs_grid(
                f"{part.class_name} then returns the shapes {got} {others}. If they are meant, "
                "pass check_shapes=False"
            )
        self.unchecked = []
        return output

    def _is_harmless(self, got: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
        """Whether an output has its shape, or is hidden states that hold the kept tokens alone."""
        is_hidden = len(wanted) == 3 and wanted[2] == self._width
        return got == wanted or (is_hidden and len(got) == 3 and got[::2] == wanted[::2])

    def _find_extra_tokens(self, is_patch: list[bool]) -> None:
        """Class and register tokens are those that do not depend on the image."""
        if any(is_patch) and not all(is_patch):
            self._extra, self._trailing = is_patch.index(True), is_patch[::-1].index(True)
            if self._extra + self._trailing < is_patch.count(False):
                raise _needs_grid(f"{self.path!r} has other tokens between them")

    def _count_patches(self, embedding: Part, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        is_map = embedding.is_convolution
        self._patches = (output.shape[2:] if is_map else output.shape[1:-1]).numel()
        return output

    def call(self, patch: Patch, rate: float, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        found = tensors.main_input(args, kwargs)
        if found is None or (self._extra is None and not self._patches):
            return forward(*args, **kwargs)
        key, given = found
        view, axis = self.examples.split(given, patch)
        is_turned = axis == 1 and view.ndim == given.ndim
        x = given.transpose(0, 1) if is_turned else given
        if x.ndim != 3 or (self._extra is None and x.shape[1] < self._patches):
            raise _needs_grid(f"{self.path!r} does not take them as one sequence")
        if any(
            other is not given and other.ndim > 1 for other in tensors.tensors_in([args, kwargs])
        ):
            raise _needs_grid(f"{self.path!r} also takes a mask or positions for all of them")
        if (reached := self.examples.from_input(given, patch)) is not None:
            self._find_extra_tokens(reached.any(2).any(int(is_turned)).tolist())
        if self._extra is None:
            self._extra = x.shape[1] - self._patches
        self.fired, self._width = True, x.shape[2]
        x = keep_patches(x, self._extra, rate, self._trailing)
        args, kwargs = tensors.with_input(args, kwargs, key, x.transpose(0, 1) if is_turned else x)
        return forward(*args, **kwargs)


def _tower(embedding: Part, layers: list[Layer]) -> tuple[Part, list[Layer]]:
    """The smallest part around the patch embedding that has layers, as CLIP's image encoder."""
    for holder in embedding.ancestors():
        inside = [x for x in layers if x.attentions and holder in x.part.ancestors()]
        if inside:
            return holder, inside
    return embedding, []


def _refuse_grids(model: ModelView, tower: Part, layers: list[Layer]) -> None:
    task = type(model.task_model).__name__
    if re.search(_PER_PATCH, task) or (model.generates and not model.is_encoder_decoder):
        raise _needs_grid(f"{task} reads an output for each of them")
    for part in (tower, *tower.ancestors()):  # a backbone inside the user's own model
        is_known = type(part.module).__module__.startswith(("timm.", "transformers."))
        if is_known and re.search(_PER_PATCH, part.class_name):
            raise _needs_grid(f"{part.class_name} reads an output for each of them")
    for part in tower.walk():
        module = part.module
        weights = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        names = " ".join([part.name, part.class_name, *(name for name, _ in weights)])
        if re.search(_USES_GRID, names, re.I):
            raise _needs_grid(f"{part.path or task!r} works on their grid")
    for part in (part for layer in layers for part in layer.part.walk()):
        if (part.is_convolution and not part.features) or "Pool" in part.class_name:
            raise _needs_grid(f"{part.path!r} works on their grid")
    stacks = {layer.part.parent.path for layer in layers if layer.part.parent}
    is_in_stages = len(stacks) > 1 and any(re.search(r"\.\d+(\.|$)", path) for path in stacks)
    if is_in_stages or any(layer.is_essential for layer in layers):
        raise _needs_grid(f"{task} has stages that change their grid")


@dataclass(frozen=True)
class PatchDropout(Noise):
    """Remove a share of each image's patches, so that a vision Transformer computes less.

    >>> handle = td.apply(model, td.PatchDropout(0.5))

    They go after positions are added. Class and register tokens stay, and nothing is rescaled.
    A model that needs the grid of patches, such as Swin or a segmentation model, is refused.

    Args:
        p: The share to remove. It is the same for each image.
        check_shapes: Refuse a model of your own whose outputs change shape without the patches.
        batch_axis: The axis of the examples where it drops, if the first pass cannot show that.
    """

    p: Rate = 0.5
    _: KW_ONLY
    check_shapes: bool = True
    batch_axis: int | None = None

    looks_for = "Transformer over image patches"

    def __post_init__(self) -> None:
        super().__post_init__()
        validate.choice("PatchDropout", "check_shapes", self.check_shapes, True, False)
        validate.axis("PatchDropout", "batch_axis", self.batch_axis)

    def _site(self, model: ModelView, part: Part, **fields: Any) -> Site:
        examples = BatchAxis(model, part, "PatchDropout", self.batch_axis)
        around = [holder for holder in part.ancestors() if holder.called_parts() == [holder]]
        is_checked = self.check_shapes and any(p.is_own_code for p in model.root.walk())
        unchecked = around if is_checked else []
        return _PatchSite("patches", part, self.p, examples=examples, unchecked=unchecked, **fields)

    def find_sites(self, model: ModelView) -> list[Site]:
        if (embedding := model.patch_embedding) is None or "feature_projection" in embedding.path:
            return []
        tower, layers = _tower(embedding, model.layers)
        if not layers:
            return []
        _refuse_grids(model, tower, layers)
        own = [part for part in tower.walk() if part.class_name.startswith("PatchDropout")]
        first = layers[0].part
        return [self._site(model, first, required=True, embedding=embedding, own=own)]

    def sites_at(self, model: ModelView, part: Part) -> list[Site]:
        if model.patch_embedding is not None:
            return [self._site(model, part, embedding=model.patch_embedding, own=[])]
        weights = model.root.module.named_parameters()
        extra = sum(w[..., 0].numel() for name, w in weights if re.search(_EXTRA_TOKENS, name))
        return [self._site(model, part, embedding=None, own=[], _extra=extra)]
