"""Run by test_distributed.py on each of two processes. Saves what each case ended with."""

import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import torchdrop as td
from tests import families

CASES = [
    ("ddp", "bert", "layerdrop:p=0.5+moredrop"),
    ("ddp", "t5", "unidrop:structure=0.5+rdrop"),
    ("ddp", "resnet", "dropblock+moredrop"),
    ("ddp", "bert", "unidrop+moredrop:single_pass=true"),
    ("ddp", "bart", "layerdrop:p=0.9+worstcasedrop"),
    ("fsdp", "bert", "layerdrop:p=0.5+moredrop"),
    ("fsdp", "llama", "unidrop:structure=0.5+dropconnect+moredrop:stop_gradient=true"),
    ("fsdp", "bert", "mixout"),
    ("fsdp+checkpoints", "bert", "layerdrop:p=0.5+moredrop"),
    ("fsdp", "resnet", "dropblock+moredrop"),
    ("fsdp", "resnet", "moredropl"),
    ("fsdp", "bert", "unidrop+moredrop:single_pass=true"),
    ("fsdp+handle.loss", "bert", "unidrop:structure=0.5+moredrop"),
    ("ddp", "resnet", "moredropl"),
    ("ddp", "llama", "dropout:p=0+droppath:p=0.6"),
    ("ddp", "llama", "dropout:p=0+droppath:p=0.6,skip_rows=false"),
    ("fsdp", "llama", "dropout:p=0+droppath:p=0.6"),
    ("ddp", "vit", "patchdropout+simcut"),
    ("ddp+handle.loss", "resnet", "layerdrop:p=0.5+moredrop"),
    ("ddp+handle.loss", "bert", "unidrop+moredrop:stop_gradient=true"),
]


def shard(module, mesh):
    fully_shard(module, mesh=mesh)
    module.set_force_sum_reduction_for_comms(True)  # torch 2.8's gloo sums when asked to average
    return module


def wrap(model, strategy):
    if strategy.startswith("ddp"):
        return DistributedDataParallel(model)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in list(model.modules()):
        if type(module).__name__ in ("BertLayer", "LlamaDecoderLayer", "ResNetBasicLayer"):
            shard(module, mesh)
    return shard(model, mesh)


def train(strategy, family, spec):
    model = families.build(family)
    if strategy.endswith("checkpoints"):
        model.activation_checkpointing_enable()
    handle = td.apply(model, spec)
    wrapped = wrap(model, strategy)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.02)
    torch.manual_seed(0)  # alike on both ranks, as Trainer has it
    losses = []
    for index in range(26 if "single_pass" in spec else 4):
        # The first batch is the same on both ranks, so there only the masks can differ.
        batch = families.batch(family, seed=index * (dist.get_rank() + 1))
        if strategy.endswith("handle.loss"):
            loss = handle.loss(lambda batch=batch: wrapped(**batch).loss)
        else:
            loss = wrapped(**batch).loss
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    weights = {
        name: (p.full_tensor() if isinstance(p, DTensor) else p).detach()
        for name, p in model.named_parameters()
    }
    return {"weights": weights, "losses": losses}


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(sys.argv[2])
    warnings.simplefilter("error", td.TorchdropWarning)
    dist.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=2)
    torch.save({case: train(*case) for case in CASES}, folder / f"{rank}.pt")
    dist.destroy_process_group()
