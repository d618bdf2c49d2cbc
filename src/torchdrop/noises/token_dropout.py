"""UniDrop's two-stage data dropout (Wu et al., 2021)."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from torchdrop.extend import (
    ArgumentSite,
    BatchAxis,
    ModelView,
    Noise,
    Part,
    Patch,
    Rate,
    Site,
    TorchdropError,
    masks,
    tensors,
    validate,
)

_SPECIAL = ("pad", "bos", "eos", "cls", "sep", "mask", "decoder_start", "image", "video", "audio")
_POOLS = r"SequenceClassification|MultipleChoice"
_PER_TOKEN = r"TokenClassification|QuestionAnswering|MaskedLM|CausalLM|LMHead|PreTraining"
_NOT_PER_TOKEN = r"label|^decoder_|^position_ids$|target"


def two_stage(droppable: Tensor, real: Tensor, p: float, keep: float) -> Tensor:
    """Which tokens go: none of a row with probability ``keep``, or else each with ``p``."""
    touched = masks.bernoulli((*droppable.shape[:-1], 1), 1 - keep, droppable.device)
    dropped = droppable & touched & masks.bernoulli(droppable.shape, p, droppable.device)
    return dropped & (real & ~dropped).any(-1, keepdim=True)


def _is_ids(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.long, torch.int) and value.ndim > 0


@dataclass(frozen=True)
class _Tokens:
    """Chooses the tokens to drop from ids whose last axis is the sequence."""

    keep: float
    pad: int | None
    protected: tuple[int, ...]
    protects_ends: bool

    def real(self, ids: Tensor, mask: object) -> Tensor:
        if isinstance(mask, Tensor) and mask.shape == ids.shape:
            return mask != 0
        return torch.ones_like(ids, dtype=torch.bool) if self.pad is None else ids != self.pad

    def choose(self, ids: Tensor, real: Tensor, p: float) -> Tensor:
        droppable = real
        for token in self.protected:
            droppable = droppable & (ids != token)
        if self.protects_ends:
            first = real.int().argmax(-1, keepdim=True)
            last = real.cumsum(-1).argmax(-1, keepdim=True)
            droppable = droppable & (ids != ids.gather(-1, first)) & (ids != ids.gather(-1, last))
        return two_stage(droppable, real, p, self.keep)


@dataclass(eq=False, kw_only=True)
class _RemovingSite(ArgumentSite):
    tokens: _Tokens
    translates: bool

    def rewrite(self, inputs: dict[str, Any], rate: float) -> dict[str, Any]:
        candidates = (key for key in inputs if not re.search(f"{_NOT_PER_TOKEN}|mask", key, re.I))
        name = next((key for key in ("input_ids", *candidates) if _is_ids(inputs.get(key))), None)
        if name is None:
            return {}
        ids = inputs[name]
        if not self.translates and getattr(inputs.get("labels"), "shape", None) == ids.shape:
            raise TorchdropError(
                "TokenDropout(mode='remove') would move tokens away from their labels, as there "
                "is one for each token. Use mode='zero'."
            )
        self.fired = True
        real = self.tokens.real(ids, inputs.get("attention_mask"))
        dropped = self.tokens.choose(ids, real, rate)
        order = dropped.to(torch.uint8).argsort(dim=-1, stable=True)
        gone = dropped.gather(-1, order)

        def close_gaps(values: Tensor, fill: int) -> Tensor:
            trailing = (1,) * (values.ndim - ids.ndim)
            index = order.view(*order.shape, *trailing).expand_as(values)
            return values.gather(ids.ndim - 1, index).masked_fill(
                gone.view(*gone.shape, *trailing), fill
            )

        changes = {
            key: close_gaps(value, (self.tokens.pad or 0) if key == name else 0)
            for key, value in inputs.items()
            if isinstance(value, Tensor)
            and value.shape[: ids.ndim] == ids.shape
            and not re.search(_NOT_PER_TOKEN, key, re.I)
        }
        if name == "input_ids" and inputs.get("attention_mask") is None and self._takes_mask():
            changes["attention_mask"] = (~gone).long()
        return changes

    def _takes_mask(self) -> bool:
        return hasattr(self.part.module, "config")


@dataclass(eq=False, kw_only=True)
class _EmbeddingSite(Site):
    examples: BatchAxis

    def install(self, patch: Patch, rate: float) -> None:
        if not self.part.is_convolution:
            self.examples.watch(patch)
        super().install(patch, rate)

    def is_time_first(self, x: Tensor, patch: Patch) -> bool:
        view, axis = self.examples.split(x, patch)
        return axis == 1 and view.ndim == x.ndim == 3


@dataclass(eq=False, kw_only=True)
class _ZeroingSite(_EmbeddingSite):
    tokens: _Tokens
    spares_source: bool = False
    """Set where the encoder shares this module, and its tokens were already removed."""

    def call(self, patch: Patch, rate: float, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        found = tensors.main_input(args, kwargs)
        if found is None or not _is_ids(ids := found[1]):
            return output
        given = patch.inputs.get("input_ids")
        if self.spares_source and given is not None and tensors.is_same_memory(given, ids):
            return output
        self.fired = True
        turned = self.is_time_first(output, patch) and ids.ndim == 2
        rows = ids.T if turned else ids
        is_target = self.spares_source or "decoder" in self.path.lower()
        is_target = is_target and ("labels" in patch.inputs or "decoder_input_ids" in patch.inputs)
        mask = patch.inputs.get("decoder_attention_mask" if is_target else "attention_mask")
        dropped = self.tokens.choose(rows, self.tokens.real(rows, mask), rate)
        return output.masked_fill((dropped.T if turned else dropped).unsqueeze(-1), 0)


@dataclass(eq=False, kw_only=True)
class _ZeroedPatchSite(_EmbeddingSite):
    keep: float

    def call(self, patch: Patch, rate: float, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        def zero(x: Tensor) -> Tensor:
            if not self.part.is_convolution and self.is_time_first(x, patch):
                return self._zero(x.transpose(0, 1), rate).transpose(0, 1)
            return self._zero(x, rate)

        self.fired = True
        return tensors.map_output(zero, forward(*args, **kwargs))

    def _zero(self, x: Tensor, rate: float) -> Tensor:
        channels = 1 if self.part.is_convolution else x.ndim - 1
        shape = [1 if axis == channels else size for axis, size in enumerate(x.shape)]
        every = x.new_ones(shape, dtype=torch.bool).view(len(x), -1)
        return x.masked_fill(two_stage(every, every, rate, self.keep).view(shape), 0)


@dataclass(frozen=True)
class TokenDropout(Noise):
    """Keep a sequence whole with probability ``keep``, or else drop each token with ``p``.

    >>> handle = td.apply(model, td.TokenDropout(0.2, keep=0.5))

    Args:
        mode: ``"remove"`` closes the gaps and pads the end. ``"zero"`` zeroes the embedding.
            ``"auto"`` removes from a classifier's input and a translation's source, and zeroes
            elsewhere, image patches too.
        protect: The ids that always stay. By default, the config's special ids and whichever
            ids open and close the sequence.
        batch_axis: The axis of the examples where it drops, if the first pass cannot show that.
    """

    p: Rate = 0.2
    _: KW_ONLY
    keep: float = 0.5
    mode: Literal["auto", "remove", "zero"] = "auto"
    protect: Sequence[int] | None = None
    batch_axis: int | None = None

    looks_for = "token or patch embedding"

    def __post_init__(self) -> None:
        super().__post_init__()
        validate.number("TokenDropout", "keep", self.keep, 0, 1)
        validate.choice("TokenDropout", "mode", self.mode, "auto", "remove", "zero")
        validate.axis("TokenDropout", "batch_axis", self.batch_axis)
        if self.protect is not None:
            listed = isinstance(self.protect, list | tuple | set | range)
            object.__setattr__(self, "protect", tuple(self.protect) if listed else (self.protect,))
            for token in self.protect:
                validate.count("TokenDropout", "an id in protect", token, 0)

    def _tokens(self, model: ModelView, table: Part) -> _Tokens:
        pad = model.config("pad_token_id", getattr(table.module, "padding_idx", None))
        pad = pad if isinstance(pad, int) else None
        if self.protect is not None:
            return _Tokens(self.keep, pad, tuple(self.protect), protects_ends=False)
        values = [model.config(f"{name}_token_id") for name in _SPECIAL]
        special = [i for v in values for i in (v if isinstance(v, list) else [v]) if i is not None]
        return _Tokens(self.keep, pad, tuple(dict.fromkeys(special)), protects_ends=True)

    def _removes(self, model: ModelView, tokens: _Tokens, translates: bool) -> bool:
        task = type(model.task_model).__name__
        if (
            self.mode == "remove"
            and not translates
            and (model.generates or re.search(_PER_TOKEN, task, re.I))
        ):
            raise TorchdropError(
                f"TokenDropout(mode='remove') would misalign the outputs of {task}, which has one "
                "for each token. Use mode='zero' or mode='auto'."
            )
        if self.mode != "auto" or self.target is not None or self.exclude is not None:
            return self.mode == "remove"
        # Padding the end needs a pad id, and a model that does not read its last position.
        can_pad = tokens.pad is not None and model.config("summary_type") != "last"
        return can_pad and (translates or bool(re.search(_POOLS, task, re.I)))

    def find_sites(self, model: ModelView) -> list[Site]:
        if self.mode == "remove" and self.target is not None:
            raise TorchdropError(
                "TokenDropout(mode='remove') changes the model's input, so it takes no target=. "
                "Use mode='zero' to drop at one embedding."
            )
        tables = model.token_embeddings
        patches = model.patch_embedding if model.attentions else None
        if patches is not None and (not tables or model.config("vision_config") is None):
            if self.mode == "remove":
                raise TorchdropError("TokenDropout cannot remove image patches. Use mode='zero'.")
            return [site for part in (patches, *tables) for site in self.sites_at(model, part)]
        if not tables:
            return []
        tokens = self._tokens(model, tables[0])
        reads_text = getattr(model.task_model, "main_input_name", "input_ids") == "input_ids"
        translates = reads_text and model.is_encoder_decoder
        if not self._removes(model, tokens, translates):
            return [site for table in tables for site in self.sites_at(model, table)]
        sites: list[Site] = [
            _RemovingSite("token removal", model.root, self.p, tokens=tokens, translates=translates)
        ]
        if translates:  # the target keeps its axis in the output, so it is zeroed
            own = [table for table in tables if "decoder" in table.path.lower()]
            sites += [
                _ZeroingSite(
                    "token zeroing",
                    table,
                    self.p,
                    tokens=tokens,
                    spares_source=not own,
                    examples=self._examples(model, table),
                )
                for table in own or tables[-1:]
            ]
        return sites

    def sites_at(self, model: ModelView, part: Part) -> list[Site]:
        module = part.module
        if any(part in (layer.part, *layer.part.ancestors()) for layer in model.layers):
            return []
        examples = self._examples(model, part)
        if not (isinstance(module, nn.Embedding) or part in model.token_embeddings):
            return [
                _ZeroedPatchSite("patch zeroing", part, self.p, keep=self.keep, examples=examples)
            ]
        tokens = self._tokens(model, part)
        return [_ZeroingSite("token zeroing", part, self.p, tokens=tokens, examples=examples)]

    def _examples(self, model: ModelView, part: Part) -> BatchAxis:
        return BatchAxis(model, part, "TokenDropout", self.batch_axis)
