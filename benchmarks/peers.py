"""The same methods, written plainly from their papers, and other libraries' drop layers.

Each takes a model to change, and returns the function that gives a batch's loss.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import torchvision.ops
from torch import Tensor, nn

from benchmarks.workloads import Batch

Loss = Callable[[Batch], Tensor]
_RATES = ("p", "drop_prob", "dropout", "attention_dropout", "activation_dropout")
_QKV = ("query", "key", "value", "q_proj", "k_proj", "v_proj")
_ACTIVATIONS = ("intermediate_act_fn", "activation_fn")


def _timm_layer(name: str, *args: Any) -> nn.Module:
    import timm.layers  # only here, so that the other suites run without it

    return getattr(timm.layers, name)(*args)


DROP_PATHS: dict[str, Callable[[float], nn.Module]] = {
    "timm": partial(_timm_layer, "DropPath"),
    "torchvision": lambda p: torchvision.ops.StochasticDepth(p, "row"),
}
DROP_BLOCKS: dict[str, Callable[[float], nn.Module]] = {
    "timm": lambda p: _timm_layer("DropBlock2d", p, 7),
    "torchvision": lambda p: torchvision.ops.DropBlock2d(p, 7),
}


def timm_drop_block_by_channel(p: float) -> nn.Module:
    """By default timm's draws one mask for all channels. This draws one for each, as ours does."""
    layer = DROP_BLOCKS["timm"](p)
    layer.couple_channels = False
    return layer


def timm_patch_dropout(model: nn.Module) -> Loss:
    model.patch_drop = _timm_layer("PatchDropout", 0.5)
    return plain(model)


def plain(model: nn.Module) -> Loss:
    def loss(batch: Batch) -> Tensor:
        if "x" in batch:
            return F.cross_entropy(model(batch["x"]), batch["labels"])
        return model(**batch).loss

    return loss


def _rates(model: nn.Module) -> list[tuple[nn.Module, str, float]]:
    found = [(m, name, vars(m).get(name)) for m in model.modules() for name in _RATES]
    return [entry for entry in found if isinstance(entry[2], float)]


def dropout(model: nn.Module, p: float = 0.1) -> Loss:
    for module, name, _ in _rates(model):
        setattr(module, name, p)
    return plain(model)


no_dropout = partial(dropout, p=0.0)


def moredrop(model: nn.Module) -> Loss:
    """Two full passes, with the rates toggled between them."""
    rates, run = _rates(model), plain(model)

    def loss(batch: Batch) -> Tensor:
        for module, name, _ in rates:
            setattr(module, name, 0.0)
        dense = run(batch)
        for module, name, rate in rates:
            setattr(module, name, rate)
        return dense + torch.tanh((run(batch) - dense) / 2)

    return loss


def rdrop(model: nn.Module) -> Loss:
    """One pass on a doubled batch."""

    def loss(batch: Batch) -> Tensor:
        twice = {name: torch.cat([value, value]) for name, value in batch.items()}
        if "x" in batch:
            logits = model(twice["x"])
            task = F.cross_entropy(logits, twice["labels"])
        else:
            output = model(**twice)
            logits, task = output.logits, output.loss
        first, second = logits.log_softmax(-1).chunk(2)
        both = sum(
            F.kl_div(a, b, reduction="none", log_target=True).sum(-1)
            for a, b in ((first, second), (second, first))
        )
        return task + both[batch["labels"] != -100].mean() / 2

    return loss


def unidrop(model: nn.Module) -> Loss:
    """``F.dropout`` at each position, and a mask on the output of each layer and on the tokens."""

    def drop(_module: nn.Module, _args: Any, output: Tensor) -> Tensor:
        return F.dropout(output, 0.1)

    def mask_layer(_module: nn.Module, args: Any, output: Tensor) -> Tensor:
        return torch.where(torch.rand((), device=output.device) < 0.1, args[0], output)

    def mask_tokens(_module: nn.Module, _args: Any, output: Tensor) -> Tensor:
        touched = torch.rand(len(output), 1, 1, device=output.device) >= 0.5
        dropped = torch.rand(*output.shape[:2], 1, device=output.device) < 0.2
        return output * ~(touched & dropped)

    for module, name, _ in _rates(model):
        if type(module).__name__.endswith("Attention"):
            setattr(module, name, 0.1)
    for path, module in model.named_modules():
        if path.endswith(_QKV + _ACTIVATIONS):
            module.register_forward_hook(drop)
        elif type(module).__name__.endswith("Layer"):
            module.register_forward_hook(mask_layer)
        elif path.endswith(("word_embeddings", "embed_tokens", "patch_embeddings")):
            module.register_forward_hook(mask_tokens)
        elif path == "lm_head" or (path == "classifier" and not hasattr(model, "dropout")):
            module.register_forward_pre_hook(lambda _, args: F.dropout(args[0], 0.1))
    return plain(model)


def with_layers(model: nn.Module, sites: list[Any], layer: Callable[[float], nn.Module]) -> None:
    """Put another library's drop layer after each module where torchdrop would drop."""
    for site in sites:
        model.set_submodule(
            site.path, nn.Sequential(model.get_submodule(site.path), layer(site.rate))
        )
