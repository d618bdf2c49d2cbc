"""Loads an encoder under a pooled head, with the pooling that its checkpoint was trained for."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from transformers import MODEL_MAPPING, AutoModel, AutoModelForSequenceClassification

from torchdrop.errors import TorchdropError
from torchdrop.tasks.common.hub import local_folder, never_fetched
from torchdrop.tasks.common.loading import load_weights, loading
from torchdrop.tasks.text.pooled_classifier import PooledConfig, PooledForSequenceClassification

# The flags of older sentence-transformers. Newer ones store the mode's name.
_MODES = {
    "mean": "pooling_mode_mean_tokens",
    "cls": "pooling_mode_cls_token",
    "lasttoken": "pooling_mode_lasttoken",
    "max": "pooling_mode_max_tokens",
}


def pooling_problem(name: str, config: Any) -> str | None:
    """Return why this checkpoint's tokens cannot be pooled, or None if they can."""
    if isinstance(config, PooledConfig):
        return None
    if config.is_encoder_decoder:
        return f"{name} is an encoder-decoder, and a probe needs a model with one stack of layers."
    if type(config) not in MODEL_MAPPING or "AutoModel" in getattr(config, "auto_map", ()):
        return f"{name} runs code of its own, which a probe's saved model could not bring along."
    if not hasattr(config, "hidden_size") or config.get_text_config() is not config:
        return f"{name}, a {config.model_type} model, is not a plain text encoder."
    return None


def load_pooled(name: str, config: Any, head: dict[str, Any], pairs: bool, trust: bool) -> Any:
    """Load a checkpoint's encoder, under a new head as ``head`` describes it."""
    if isinstance(config, PooledConfig):
        backbone = load_weights(name, AutoModelForSequenceClassification, config, trust).backbone
        pooling, embeds_sentences = config.pooling, config.embeds_sentences
    else:
        backbone = load_weights(name, AutoModel, config, trust)
        with loading(name):
            declared = _declared_pooling(name, trust)
        pooling, embeds_sentences = declared or "mean", declared is not None
    pooled = PooledConfig(
        pooling=pooling,
        embeds_sentences=embeds_sentences,
        pairs_apart=pairs and embeds_sentences,
        **head,
    )
    # Given to the constructor, it would lose its choice of attention kernel.
    pooled.text_config = backbone.config
    backbone.config.name_or_path = ""  # or the saved config would show a path on this machine
    return PooledForSequenceClassification(pooled, backbone).eval()


def _declared_pooling(name: str, trust: bool) -> str | None:
    """Return the pooling of a sentence-transformers checkpoint, or None for any other."""
    for module in _read_json(name, trust, "modules.json") or ():
        if module["type"].endswith(".Pooling"):
            config = _read_json(name, trust, f"{module['path']}/config.json") or {}
            named = config.get("pooling_mode")
            modes = (mode for mode, flag in _MODES.items() if mode == named or config.get(flag))
            return next(modes, "mean")
    return None


def _read_json(name: str, trust: bool, file: str) -> Any:
    """Return the content of a checkpoint's file, or None if it has no such file."""
    if never_fetched(name, [file]):
        raise TorchdropError(
            f"The cache lacks {file} of {name!r}, which says how it pools its tokens, and the "
            "Hugging Face Hub did not send it. Run this once with the Hub in reach."
        )
    path = Path(local_folder(name, trust), file)
    return json.loads(path.read_bytes()) if path.is_file() else None
