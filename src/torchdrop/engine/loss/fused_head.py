"""TRL's fused head, which gives each label's log-probability and never builds the logits.

Its trainers call the model with ``fused_lm_head=True``, and sum those in place of its loss.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torchdrop.engine.anatomy.view import ModelView
from torchdrop.engine.loss.labels import IGNORED
from torchdrop.engine.loss.outputs import Output
from torchdrop.engine.method.distances import to_float32
from torchdrop.engine.patching.patch import Inputs, Patch
from torchdrop.errors import TorchdropError

FLAG = "fused_lm_head"
_ROWS_AT_ONCE = 64


def backbone_of(view: ModelView) -> nn.Module | None:
    """The module whose output the fused head reads, if the model may have been given one."""
    is_patched = view.generates and "forward" in vars(view.task_model)
    return getattr(view.task_model, "base_model", None) if is_patched else None


def with_dropped_features(
    patch: Patch, drop: Callable[[Tensor], Tensor], forward: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Run the backbone, and drop what a site on the head would, were the head called."""
    output = forward(*args, **kwargs)
    if patch.inputs.get(FLAG):
        output["last_hidden_state"] = drop(output["last_hidden_state"])
    return output


def plain_arguments(given: Inputs) -> Inputs:
    """The arguments with which the model runs its own head."""
    inputs = {k: v for k, v in given.items() if k not in (FLAG, "router_aux_loss_coef")}
    if inputs.get("num_items_in_batch") is None:
        # A batch without labels then has a loss of 0, as under the fused head, and not NaN.
        targets = inputs.get("shift_labels")
        targets = inputs["labels"][:, 1:] if targets is None else targets
        inputs["num_items_in_batch"] = (targets != IGNORED).sum().clamp(min=1)
    return inputs | {"use_cache": False}


def is_output(output: Any) -> bool:
    return isinstance(output, Mapping) and "log_probs" in output and "label_mask" in output


def replace_loss(output: Any, loss: Tensor) -> Any:
    """Put the regulariser into the log-probabilities too, so that their mean is the new loss."""
    labelled = output["label_mask"]

    def check(grad: Tensor) -> None:
        weights = grad[labelled]
        if weights.numel() and weights.isfinite().all() and not weights.allclose(weights[0]):
            raise TorchdropError(
                "The trainer weights each token's log-probability on its own, so its loss is not "
                "the one that the objective regularised. With TRL, use SFTTrainer with "
                "loss_type='nll', or apply noises without an objective or loss_fn=."
            )

    shifted = output["log_probs"] - (loss - output["loss"]) * labelled
    if shifted.requires_grad:
        shifted.register_hook(check)
    output["log_probs"], output["loss"] = shifted, loss
    return output


def imitate(output: Any, targets: Tensor, loss: Tensor, *, holds_aux_loss: bool) -> Output:
    """Return what the fused head would have, from logits, with all gradient passing by ``loss``.

    Args:
        holds_aux_loss: Whether ``loss`` includes a mixture of experts' balancing loss already.
    """
    labelled = targets != IGNORED
    columns = []
    with torch.no_grad():
        rows, wanted = output["logits"].flatten(0, 1), targets.flatten().clamp(min=0)
        for logits, label in zip(
            rows.split(_ROWS_AT_ONCE), wanted.split(_ROWS_AT_ONCE), strict=True
        ):
            log_p = to_float32(logits).log_softmax(-1)
            of_label = log_p.gather(-1, label[:, None])[:, 0]
            columns.append((of_label, torch.special.entr(log_p.exp()).sum(-1), log_p.amax(-1)))
        log_probs, entropy, top = (
            torch.cat(column).view_as(targets).where(labelled, 0)
            for column in zip(*columns, strict=True)
        )
    aux_loss, own = output.get("aux_loss"), -log_probs.sum() / labelled.sum().clamp(min=1)
    if holds_aux_loss and isinstance(aux_loss, Tensor):  # the trainer adds it again
        aux_loss, own = aux_loss.detach(), output["loss"].detach()
    fused = Output(
        loss=own,
        log_probs=log_probs,
        entropy=entropy,
        is_top1=(log_probs == top) & labelled,
        label_mask=labelled,
        aux_loss=aux_loss,
    )
    return replace_loss(fused, loss)
