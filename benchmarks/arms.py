"""What is compared on each model."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch.nn.functional as F
from torch import nn

import torchdrop as td
from benchmarks import peers
from benchmarks.peers import Loss

Setup = Callable[[nn.Module], Loss]


@dataclass(frozen=True)
class Arm:
    name: str
    setup: Setup
    heaviest: Setup | None = None
    """For an arm that skips whole layers or passes: its costliest step, which sets its memory."""
    peer: str | None = None
    """The arm that its time is also set against."""


def ours(*methods: td.Noise | td.Objective) -> Setup:
    def setup(model: nn.Module) -> Loss:
        td.apply(model, *methods, loss_fn=None if hasattr(model, "config") else F.cross_entropy)
        return lambda batch: model(**batch).loss

    return setup


def theirs(
    noise: td.Noise, layer: Callable[[float], nn.Module], then: Setup = peers.plain
) -> Setup:
    def setup(model: nn.Module) -> Loss:
        with td.apply(model, noise) as handle:
            sites = handle.sites
        peers.with_layers(model, sites, layer)
        return then(model)

    return setup


BASELINE = Arm("baseline", peers.plain)
TRANSFORMER_ARMS = [
    BASELINE,
    Arm("no dropout", peers.no_dropout),
    Arm("`MoReDropL()`", ours(td.MoReDropL()), peer="no dropout"),
    Arm("`Dropout(0.1)`", ours(td.Dropout(0.1))),
    Arm(
        "`UniDrop()`",
        ours(td.UniDrop()),
        heaviest=ours(td.UniDrop(structure=1e-9)),
        peer="no dropout",
    ),
    Arm("peer: UniDrop", peers.unidrop),
    Arm(
        "`MoReDrop(single_pass=True)`",
        ours(td.MoReDrop(single_pass=True)),
        heaviest=ours(td.MoReDrop(single_pass=True, alpha=2)),
        peer="peer: MoReDrop",
    ),
    Arm(
        "`MoReDrop(stop_gradient=True)`",
        ours(td.MoReDrop(stop_gradient=True)),
        peer="peer: MoReDrop",
    ),
    Arm("`MoReDrop()`", ours(td.MoReDrop()), peer="peer: MoReDrop"),
    Arm("peer: MoReDrop", peers.moredrop),
    Arm("`RDrop()`", ours(td.RDrop()), peer="peer: R-Drop"),
    Arm("peer: R-Drop", peers.rdrop),
]
RESNET_ARMS = [
    BASELINE,
    Arm("`MoReDropL()`", ours(td.MoReDropL())),
    Arm("`DropPath()`", ours(td.DropPath()), peer="peer: timm DropPath"),
    *(Arm(f"peer: {k} DropPath", theirs(td.DropPath(), v)) for k, v in peers.DROP_PATHS.items()),
    Arm("`DropBlock()`", ours(td.DropBlock()), peer="peer: timm DropBlock"),
    *(Arm(f"peer: {k} DropBlock", theirs(td.DropBlock(), v)) for k, v in peers.DROP_BLOCKS.items()),
    Arm(
        "`DropBlock(), MoReDrop()`",
        ours(td.DropBlock(), td.MoReDrop()),
        peer="peer: MoReDrop, timm DropBlock",
    ),
    Arm(
        "peer: MoReDrop, timm DropBlock",
        theirs(td.DropBlock(), peers.DROP_BLOCKS["timm"], peers.moredrop),
    ),
    Arm(
        "`DropBlock(), RDrop()`",
        ours(td.DropBlock(), td.RDrop()),
        peer="peer: R-Drop, timm DropBlock",
    ),
    Arm(
        "peer: R-Drop, timm DropBlock",
        theirs(td.DropBlock(), peers.DROP_BLOCKS["timm"], peers.rdrop),
    ),
]


def _without_dropout(then: Setup) -> Setup:
    def setup(model: nn.Module) -> Loss:
        peers.no_dropout(model)
        return then(model)

    return setup


_DROP_PATH = td.DropPath(0.3, by_depth=False)
_MASKED = td.DropPath(0.3, by_depth=False, skip_rows=False)
DROP_PATH_ARMS = [
    Arm(BASELINE.name, peers.no_dropout),
    Arm("`DropPath(0.3, by_depth=False)`", _without_dropout(ours(_DROP_PATH))),
    Arm("the same with `skip_rows=False`", _without_dropout(ours(_MASKED))),
]
PATCH_ARMS = [
    *DROP_PATH_ARMS,
    Arm("peer: timm DropPath", theirs(_DROP_PATH, peers.DROP_PATHS["timm"])),
    Arm("`PatchDropout(0.5)`", ours(td.PatchDropout()), peer="peer: timm PatchDropout"),
    Arm("peer: timm PatchDropout", peers.timm_patch_dropout),
]
SUITES = {
    **{name: (name, TRANSFORMER_ARMS) for name in ("minilm", "bert", "seq2seq", "vit")},
    "resnet": ("resnet", RESNET_ARMS),
    "skip-vit": ("timm-vit", PATCH_ARMS),
    "skip-bert": ("bert", DROP_PATH_ARMS),
    "skip-llama": ("llama", DROP_PATH_ARMS),
}
"""Each suite's workload, and its arms with the baseline first."""
NEED_TIMM = ("overheads", "resnet", "skip-vit")
