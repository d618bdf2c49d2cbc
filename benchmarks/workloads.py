"""The models and batches that are timed. Weights are random, so nothing is downloaded."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torchvision
import transformers as hf
from torch import Tensor, nn

from torchdrop.tasks.images.scratch import build_image_model

Batch = dict[str, Tensor]


@dataclass(frozen=True)
class Workload:
    title: str
    model: Callable[[], nn.Module]
    batch: Callable[[int], Batch]
    batch_size: int


def _text(length: int, vocabulary: int, *, per_token: bool = False) -> Callable[[int], Batch]:
    def batch(size: int) -> Batch:
        # Up to a quarter of each row is padding, as in batches grouped by length.
        mask = torch.arange(length) < length - torch.arange(size)[:, None] % (length // 4)
        ids = torch.randint(200, vocabulary, (size, length)) * mask
        labels = ids.flip(0).masked_fill(~mask, -100) if per_token else torch.arange(size) % 2
        return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}

    return batch


def _images(name: str, side: int = 224) -> Callable[[int], Batch]:
    return lambda size: {name: torch.randn(size, 3, side, side), "labels": torch.arange(size) % 2}


def _bert(**sizes: Any) -> Callable[[], nn.Module]:
    return lambda: hf.BertForSequenceClassification(hf.BertConfig(**sizes))


def _translator() -> nn.Module:
    each = {"layers": 3, "attention_heads": 4, "ffn_dim": 1024}
    sizes = {f"{side}_{k}": v for side in ("encoder", "decoder") for k, v in each.items()}
    rates = dict.fromkeys(("dropout", "attention_dropout"), 0.1)
    config = hf.BartConfig(
        vocab_size=4000, d_model=256, pad_token_id=0, bos_token_id=1, **sizes, **rates
    )
    return hf.BartForConditionalGeneration(config)


def _iwslt() -> nn.Module:
    each = {"layers": 6, "attention_heads": 4, "ffn_dim": 1024}
    sizes = {f"{side}_{k}": v for side in ("encoder", "decoder") for k, v in each.items()}
    tokens = {"vocab_size": 10_000, "pad_token_id": 0, "decoder_start_token_id": 2}
    config = hf.MarianConfig(
        d_model=512, dropout=0.3, activation_function="relu", use_cache=False, **tokens, **sizes
    )
    return hf.MarianMTModel(config)


def _cifar() -> nn.Module:
    return build_image_model("scratch/resnet18", 32, {"num_labels": 10})[0]


def _vit() -> nn.Module:
    rates = dict.fromkeys(("hidden_dropout_prob", "attention_probs_dropout_prob"), 0.1)
    config = hf.ViTConfig(hidden_size=384, num_attention_heads=6, intermediate_size=1536, **rates)
    return hf.ViTForImageClassification(config)


def _llama() -> nn.Module:
    sizes = {"hidden_size": 512, "intermediate_size": 1376, "num_hidden_layers": 8}
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=4000, num_attention_heads=8, **sizes))


def _timm_vit() -> nn.Module:
    import timm

    return timm.create_model("vit_small_patch16_224", num_classes=10)


WORKLOADS = {
    "minilm": Workload(
        "MiniLM-L6, {} x 64 tokens",
        _bert(hidden_size=384, num_hidden_layers=6, intermediate_size=1536),
        _text(64, 30522),
        32,
    ),
    "bert": Workload("BERT-base, {} x 128 tokens", _bert(), _text(128, 30522), 16),
    "bert-32": Workload("BERT-base, {} x 128 tokens", _bert(), _text(128, 30522), 32),
    "iwslt": Workload(
        "The IWSLT Transformer, {} x 32 tokens", _iwslt, _text(32, 10_000, per_token=True), 128
    ),
    "vit-base": Workload(
        "ViT-B/16, {} x 224 px",
        lambda: hf.ViTForImageClassification(hf.ViTConfig()),
        _images("pixel_values"),
        32,
    ),
    "cifar": Workload("CIFAR's ResNet-18, {} x 32 px", _cifar, _images("pixel_values", 32), 128),
    "seq2seq": Workload(
        "Encoder-decoder (3 + 3 layers, width 256), {} x 32 tokens",
        _translator,
        _text(32, 4000, per_token=True),
        32,
    ),
    "vit": Workload("ViT-S/16, {} x 224 px", _vit, _images("pixel_values"), 4),
    "timm-vit": Workload("timm's ViT-S/16, {} x 224 px", _timm_vit, _images("x"), 16),
    "llama": Workload(
        "Llama (8 layers, width 512), {} x 64 tokens", _llama, _text(64, 4000, per_token=True), 16
    ),
    "resnet": Workload(
        "ResNet-18, {} x 224 px",
        lambda: torchvision.models.resnet18(num_classes=10),
        _images("x"),
        8,
    ),
}
