"""Puts a pooled head on an encoder."""

from __future__ import annotations

import copy
from typing import Any

import torch
from transformers import MODEL_MAPPING, AutoModelForSequenceClassification

from torchdrop.tasks.common.loading import load_weights, loading
from torchdrop.tasks.text.pooled_classifier import (
    T5_FAMILY,
    PooledConfig,
    PooledForSequenceClassification,
    encoder_class,
)
from torchdrop.tasks.text.sentence_encoder import Checkpoint, SentenceSteps


def pooling_problem(checkpoint: Checkpoint, config: Any) -> str | None:
    """Return why this checkpoint's tokens cannot be pooled, or None if they can."""
    name = checkpoint.name
    if isinstance(config, PooledConfig) or is_t5_encoder(checkpoint, config):
        return None
    if config.is_encoder_decoder or "t5" in config.model_type:
        return f"{name} is an encoder-decoder, and a probe needs a model with one stack of layers."
    if type(config) not in MODEL_MAPPING or "AutoModel" in getattr(config, "auto_map", ()):
        return f"{name} runs code of its own, which a probe's saved model could not bring along."
    if not hasattr(config, "hidden_size") or config.get_text_config() is not config:
        return f"{name}, a {config.model_type} model, is not a plain text encoder."
    return None


def is_t5_encoder(checkpoint: Checkpoint, config: Any) -> bool:
    """Whether a checkpoint is the encoder half of a T5, for which transformers has no head."""
    is_half = any(name.endswith("EncoderModel") for name in config.architectures or ())
    return config.model_type in T5_FAMILY and (is_half or checkpoint.embeds_sentences)


def load_pooled(name: str, config: Any, steps: SentenceSteps, trust: bool, **head: Any) -> Any:
    """Load an encoder under a new head, as the config entries in ``head`` describe it."""
    if isinstance(config, PooledConfig):
        saved = load_weights(name, AutoModelForSequenceClassification, config, trust)
        return with_new_head(saved, **head)
    backbone = load_weights(name, encoder_class(config), config, trust)
    pooled = PooledConfig(**steps.config, **head)
    # Given to the constructor, it would lose its choice of attention kernel.
    pooled.text_config = backbone.config
    backbone.config.name_or_path = ""  # or the saved config would show a path on this machine
    model = PooledForSequenceClassification(pooled, backbone).eval()
    with loading(name):
        for layer, weights in zip(model.vector_layers, steps.weights, strict=True):
            layer.load_state_dict(weights)
    return model


def with_new_head(model: Any, **head: Any) -> Any:
    """Return another model around the same encoder objects. No global random stream is used."""
    config = copy.copy(model.config)
    config.update(head)
    with torch.random.fork_rng([]):
        other = PooledForSequenceClassification(config, model.backbone)
    other.vector_layers = model.vector_layers
    return other.to(model.device).eval()
