"""The losses of sentence-transformers: modules that hold the model, and return only a number."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchdrop.engine.anatomy.view import ModelView
from torchdrop.engine.method.distances import to_float32
from torchdrop.engine.method.result import REGRESSION, Result
from torchdrop.engine.patching.patch import Patch

_NOTE = "embeddings"


def record(patch: Patch, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run the model, and keep its embeddings or scores, which stand in for logits."""
    output = forward(*args, **kwargs)
    found = output if isinstance(output, Mapping) else {}
    if isinstance(x := found.get("sentence_embedding"), Tensor):
        # At this length, the mean squared difference of two embeddings is 2 (1 - cosine).
        x = F.normalize(to_float32(x), dim=-1) * x.shape[-1] ** 0.5
        patch.notes.setdefault(_NOTE, []).append((x, REGRESSION))
    elif isinstance(x := found.get("scores"), Tensor):  # a cross-encoder's
        patch.notes.setdefault(_NOTE, []).append((x.reshape(len(x), -1), None))
    return output


def is_loss_in_parts(view: ModelView, output: Any) -> bool:
    """Whether the output is a dict of named terms, which the trainer sums."""
    return view.embedder is not None and _has_parts(output)


def _has_parts(output: Any) -> bool:
    return type(output) is dict and bool(output) and all(map(_is_scalar, output.values()))


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 0


def renewed(output: Any) -> Any:
    """A loss as new tensors, so that backward activates the pass before a cache embeds again."""
    if _has_parts(output):
        return {name: value.clone() for name, value in output.items()}
    return output.clone() if _is_scalar(output) else output


def result_of(output: Any, notes: dict[str, Any]) -> Result | None:
    """The result of a pass, or None if its output is not such a loss."""
    if not (_is_scalar(output) or _has_parts(output)):
        return None
    loss = torch.stack([output] if _is_scalar(output) else list(output.values())).sum()
    recorded = notes.get(_NOTE, [])
    # A caching loss embeds without gradients, which could then not pass through a divergence.
    usable = [x for x, _ in recorded if x.requires_grad == loss.requires_grad]
    return Result(loss, torch.cat(usable), kind=recorded[0][1]) if usable else Result(loss)


def with_regularizer(parts: dict[str, Tensor], loss: Tensor) -> dict[str, Tensor]:
    """The terms, and one more that makes their sum ``loss``."""
    values = {name: value.detach() for name, value in parts.items()}
    return values | {"torchdrop": loss - sum(values.values())}
