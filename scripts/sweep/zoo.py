"""Architectures, built small with random weights, and a batch for each."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import timm
import torch
import torch.nn.functional as F
import torchvision
import transformers as hf
from torch import nn
from transformers.models.auto import modeling_auto as auto

VOCAB, WIDTH, DEPTH, HEADS = 128, 32, 2, 2
MOST_PARAMETERS = 32_000_000
TASKS = {
    "seq2seq": (auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES, hf.AutoModelForSeq2SeqLM),
    "causal": (auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, hf.AutoModelForCausalLM),
    "text": (
        auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
        hf.AutoModelForSequenceClassification,
    ),
    "image": (
        auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
        hf.AutoModelForImageClassification,
    ),
    "audio": (
        auto.MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING_NAMES,
        hf.AutoModelForAudioClassification,
    ),
}
TIMM = [
    *("test_resnet", "test_efficientnet", "test_convnext", "test_nfnet", "test_byobnet"),
    *("resnet18", "resnetv2_18", "seresnet18", "regnetx_002", "mobilenetv3_small_050"),
    *("test_vit", "deit_tiny_patch16_224", "eva02_tiny_patch14_224", "cait_xxs24_224"),
    *("pvt_v2_b0", "swin_tiny_patch4_window7_224", "mobilevit_xxs", "levit_128s"),
    *("mixer_s32_224", "poolformer_s12"),
]
TORCHVISION = [
    *("resnet18", "resnext50_32x4d", "mobilenet_v2", "mobilenet_v3_small", "efficientnet_b0"),
    *("regnet_x_400mf", "shufflenet_v2_x0_5", "squeezenet1_1", "densenet121", "convnext_tiny"),
    *("swin_t", "vit"),
]
_SIZES = {
    r"vocab_size(_per_layer_input)?|(src|tgt|decoder)_vocab_size": VOCAB,
    r"hidden_size|d_model|n_embd|dim|emb_dim|embed_dim|(input_|output_)?embedding_size"
    r"|word_embed_proj_dim|d_embed|pooler_hidden_size|embedding_dim|lru_width"
    r"|attention_hidden_size|output_hidden_size": WIDTH,
    r"\w*(intermediate_size|ffn_dim|ffn_hidden_size)\w*|d_ff|d_inner|n_inner|hidden_dim|dff": 48,
    r"(num_|n_)(hidden_|decoder_|encoder_)?layers?|(encoder|decoder)_layers": DEPTH,
    r"(num_|n_)(attention_|key_value_|kv_|encoder_attention_|decoder_attention_)?heads?"
    r"|(encoder|decoder)_attention_heads|linear_num_(key|value)_heads|index_n_heads": HEADS,
    r"(global_|attention_|v_|linear_key_|linear_value_|index_)?head_dim": 16,
    r"d_kv|d_head|kv_channels": 16,
    r"qk_(rope|nope)_head_dim|rotary_dim|\w+_lora_rank|\w*(d_state|state_size|chunk_size)": 8,
    r"hidden_size_per_layer_input|(coordinate|shape)_size": 4,
    r"(num|n|moe_num)_(local_|routed_)?experts|mamba_(n|num)_heads": 4,
    r"num_experts_per_tok|moe_k|moe_topk|top_k_experts": 2,
    r"n_groups?|topk_group|mamba_n_groups|first_k_dense_replace|num_dense_layers": 1,
    r"mamba_(d_head|head_dim)": 16,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r"max_position_embeddings|n_positions|max_seq_len": 64,
    r"num_conv_pos_embedding_groups": 2,
}
_UNSET = (
    "num_key_value_heads",
    "head_dim",
    "vocab_size",
    "n_routed_experts",
    "num_experts_per_tok",
)
_PER_LAYER = (
    r"layer_types|layers_block_type|mlp_layer_types|no_rope_layers|\w+_pattern|\w+_per_layer"
)


@dataclass
class Subject:
    model: nn.Module
    batch: dict[str, Any]
    loss_fn: Any = None


def names() -> list[str]:
    """Each architecture once, as ``source/name``."""
    types = sorted({name for mapping, _ in TASKS.values() for name in mapping})
    return [
        *(f"transformers/{name}" for name in types),
        *(f"timm/{name}" for name in TIMM),
        *(f"torchvision/{name}" for name in TORCHVISION),
    ]


def task_of(name: str) -> str:
    source, _, model_type = name.partition("/")
    if source != "transformers":
        return "image"
    tasks = [task for task, (mapping, _) in TASKS.items() if model_type in mapping]
    is_encoder = model_type in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and "seq2seq" not in tasks
    return "text" if is_encoder and "text" in tasks else tasks[0]


def _shrunk(settings: dict[str, Any], keep: str) -> dict[str, Any]:
    small = {}
    for key, value in settings.items():
        size = next((size for names, size in _SIZES.items() if re.fullmatch(names, key)), None)
        if isinstance(value, dict) and key.endswith("_config"):
            value = _shrunk(value, keep)
        elif value is None and key in _UNSET and not re.fullmatch(keep, key):
            value = size
        elif type(value) is int and size is not None and not re.fullmatch(keep, key):
            value = min(value, size)
        elif key.endswith("token_id") and (value is not None or key.startswith("pad")):
            ours = {"pad": 0, "bos": 1, "eos": 2, "sep": 2, "dec": 1, "cls": 1}.get(key[:3], 3)
            value = value if value in (0, 1, 2) and key.startswith("pad") else ours
        elif isinstance(value, list) and value and re.fullmatch(_PER_LAYER, key):
            kinds = list(dict.fromkeys(map(str, value)))  # keep one layer of each of two kinds
            value = [next(v for v in value if str(v) == kind) for kind in (kinds[0], kinds[-1])]
        elif key == "image_size" and value == 224 and not keep and "window_size" not in settings:
            value = 64
        elif key == "depths" and value:
            value = [min(depth, 2) for depth in value]
        elif key == "conv_dim":
            value = [8] * len(value)
        elif key in ("initializer_range", "init_std") and isinstance(value, float):
            value = 0.1
        small[key] = value
    return small


def _configs(model_type: str) -> Iterator[hf.PreTrainedConfig]:
    """Small configs, from the smallest. Some sizes depend on others, so several are tried."""
    cls = hf.CONFIG_MAPPING[model_type]
    defaults = cls().to_dict()
    for keep in ("", r"\w*head_dim|rotary_dim|d_head", r"\w*(heads?|head_dim|hidden_size|dim)"):
        small = _shrunk(defaults, keep)
        changed = {key: value for key, value in small.items() if value != defaults[key]}
        derived = {k: v for k, v in changed.items() if not re.fullmatch(_PER_LAYER, k)}
        for settings in (changed, derived):
            try:
                yield cls(**settings)
            except Exception:  # the next variant may do
                continue


def _batch(task: str, model: Any) -> dict[str, Any]:
    labels = torch.tensor([0, 1, 1, 0])
    if task == "audio":
        bins = getattr(model.config, "feature_projection_input_dim", None)
        return {
            model.main_input_name: torch.randn(4, *((40, bins) if bins else (6000,))),
            "labels": labels,
        }
    if task == "image":
        config = getattr(model.config, "vision_config", model.config)
        side = getattr(config, "image_size", 64)
        shape = side if isinstance(side, list | tuple) else (side, side)
        return {"pixel_values": torch.randn(2, 3, *shape), "labels": labels[:2]}
    ids = torch.randint(4, VOCAB, (4, 12))
    ids[:, 0], ids[:, -1] = 1, 2
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels}
    return batch if task == "text" else batch | {"labels": ids.flip(0)}


def _hub(model_type: str, task: str) -> Subject:
    failure: Exception = ValueError("no small config")
    for config in _configs(model_type):
        try:
            config.use_cache = config.get_text_config().use_cache = False
            if task == "seq2seq" and getattr(config, "decoder_start_token_id", None) is None:
                config.decoder_start_token_id = 1
            with torch.device("meta"):
                size = TASKS[task][1].from_config(config).num_parameters()
            if size > MOST_PARAMETERS:
                raise ValueError("too large")
            model = TASKS[task][1].from_config(config).float().train()
            subject = Subject(model, _batch(task, model))
            loss = model(**subject.batch).loss
            if not (loss.ndim == 0 and loss.isfinite()):
                raise ValueError("no finite loss")
            loss.backward()
            return subject
        except Exception as error:  # the next variant may do
            failure = error
    raise failure


def build(name: str) -> Subject:
    """Raises if the untouched model cannot take a training step at a small size."""
    torch.manual_seed(0)
    source, _, model_type = name.partition("/")
    if source == "transformers":
        subject = _hub(model_type, task_of(name))
    else:
        side = 64
        if source == "timm":
            fixed = timm.get_pretrained_cfg(model_type).fixed_input_size
            side = 56 if "patch14" in model_type else 128 if "mobilevit" in model_type else side
            model = timm.create_model(
                model_type, num_classes=2, **({"img_size": side} if fixed else {})
            )
        elif model_type == "vit":
            model = torchvision.models.VisionTransformer(side, 16, 2, 2, WIDTH, 48, num_classes=2)
        else:
            model = torchvision.models.get_model(model_type, num_classes=2)
        batch = {"x": torch.randn(2, 3, side, side), "labels": torch.tensor([0, 1])}
        subject = Subject(model.train(), batch, F.cross_entropy)
    # A weight that starts at or near zero would hide the noise in its branch.
    with torch.no_grad():
        for parameter in subject.model.parameters():
            if parameter.is_floating_point() and parameter.abs().max() < 1e-3:
                parameter.normal_(std=0.1)
    return subject
