"""PatchDropout (Liu et al., 2023)."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchdrop.extend import (
    Layer,
    ModelView,
    Noise,
    Part,
    Patch,
    Rate,
    Site,
    TorchdropError,
    tensors,
)

_USES_GRID = r"rope|rotary|rel_?pos|relative_?pos|window|attention_bias|temporal|detection_token"
_PER_PATCH = r"Segment|Depth|Detection|MaskedImage|PreTraining|Backbone|Pose|MAE|Feature\w+Net"
_EXTRA_TOKENS = r"(^|\.)(cls|class|dist|reg|register)(_tokens?|_embedding)?$"
_WAY_OUT = "TokenDropout zeroes patches, and leaves them in place."


def keep_patches(x: Tensor, extra: int, p: float) -> Tensor:
    """Keep the first ``extra`` tokens, and in each row a random ``1 - p`` of the others."""
    patches = x.shape[1] - extra
    count = max(1, round(patches * (1 - p)))
    chosen = torch.rand(len(x), patches, device=x.device).topk(count).indices.sort().values
    first = torch.arange(extra, device=x.device).expand(len(x), -1)
    index = torch.cat([first, chosen + extra], dim=1)
    return x.gather(1, index[..., None].expand(-1, -1, x.shape[2]))


def _unless_as_maps(method: Any, /, *args: Any, **kwargs: Any) -> Any:
    """timm would fold the kept patches onto the whole grid, and so mix them with the channels."""
    if kwargs.get("output_fmt", "NCHW") != "NLC":
        raise _needs_grid("forward_intermediates puts them back on their grid")
    return method(*args, **kwargs)


def _needs_grid(cause: str) -> TorchdropError:
    return TorchdropError(f"PatchDropout cannot remove patches: {cause}. {_WAY_OUT}")


@dataclass(eq=False, kw_only=True)
class _PatchSite(Site):
    """The input of the first layer, where each patch has its position already.

    Args:
        embedding: The module whose output shows how many of the tokens are patches.
        own: The model's own patch dropout, which this replaces.
    """

    embedding: Part | None
    own: list[Part]
    _extra: int | None = None
    _patches: int = 0

    acts_at_zero = True

    def install(self, patch: Patch, rate: float) -> None:
        for part in self.own:
            patch.set(part.module, "training", False)
        if rate:
            if self.embedding is not None:
                patch.wrap(self.embedding.module, partial(self._count_patches, self.embedding))
            for part in self.part.ancestors():
                if hasattr(part.module, "forward_intermediates"):
                    patch.wrap(part.module, _unless_as_maps, method="forward_intermediates")
            # Outermost, so that the patches go even if LayerDrop skips this layer.
            patch.wrap(self.part.module, partial(self.call, patch, rate), outermost=True)

    def _count_patches(self, embedding: Part, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        is_map = embedding.is_convolution
        self._patches = (output.shape[2:] if is_map else output.shape[1:-1]).numel()
        return output

    def call(self, patch: Patch, rate: float, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        found = tensors.main_input(args, kwargs)
        if found is None or (self._extra is None and not self._patches):
            return forward(*args, **kwargs)
        key, x = found
        if x.ndim != 3 or (self._extra is None and x.shape[1] < self._patches):
            raise _needs_grid(f"{self.path!r} does not take them as one sequence")
        if any(other is not x and other.ndim > 1 for other in tensors.tensors_in([args, kwargs])):
            raise _needs_grid(f"{self.path!r} also takes a mask or positions for all of them")
        if self._extra is None:
            self._extra = x.shape[1] - self._patches
        self.fired = True
        args, kwargs = tensors.with_input(args, kwargs, key, keep_patches(x, self._extra, rate))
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
    """

    p: Rate = 0.5

    looks_for = "Transformer over image patches"

    def find_sites(self, model: ModelView) -> list[Site]:
        if (embedding := model.patch_embedding) is None or "feature_projection" in embedding.path:
            return []
        tower, layers = _tower(embedding, model.layers)
        if not layers:
            return []
        _refuse_grids(model, tower, layers)
        own = [part for part in tower.walk() if part.class_name.startswith("PatchDropout")]
        first = layers[0].part
        return [_PatchSite("patches", first, self.p, required=True, embedding=embedding, own=own)]

    def sites_at(self, model: ModelView, part: Part) -> list[Site]:
        if model.patch_embedding is not None:
            return [_PatchSite("patches", part, self.p, embedding=model.patch_embedding, own=[])]
        weights = model.root.module.named_parameters()
        extra = sum(w[..., 0].numel() for name, w in weights if re.search(_EXTRA_TOKENS, name))
        return [_PatchSite("patches", part, self.p, embedding=None, own=[], _extra=extra)]
