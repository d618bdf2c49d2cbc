"""Loads a model with no data at hand, for ``torchdrop inspect``."""

from __future__ import annotations

from typing import Any

import transformers as hf

from torchdrop.tasks.pretrained import load_classifier, load_config, load_weights
from torchdrop.tasks.scratch import scratch_kind
from torchdrop.tasks.scratch_images import build_image_model
from torchdrop.tasks.scratch_transformer import build_transformer
from torchdrop.tasks.targets import Classes

_CIFAR_SIDE = 32


def load_bare(name: str, trust: bool) -> Any:
    """A model that writes text keeps its own head. Any other gets the one that training would."""
    head = Classes(["0", "1"]).config()
    if (kind := scratch_kind(name)) == "images":
        return build_image_model(name, _CIFAR_SIDE, head)[0]
    if kind == "translation":
        return build_transformer(name, [], None)[0]
    config = load_config(name, trust)
    built_as = " ".join(config.architectures or ())
    if type(config) in hf.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING and "Classif" not in built_as:
        return load_weights(name, hf.AutoModelForSeq2SeqLM, config, trust)
    if any(end in built_as for end in ("CausalLM", "LMHeadModel", "ConditionalGeneration")):
        own = getattr(hf, config.architectures[0], hf.AutoModelForCausalLM)
        return load_weights(name, own, config, trust)
    for reads, auto_class, supported in (
        ("images", hf.AutoModelForImageClassification, hf.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING),
        (
            "text",
            hf.AutoModelForSequenceClassification,
            hf.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
        ),
    ):
        if type(config) in supported:
            return load_classifier(name, auto_class, supported, reads, head, trust)
    return load_weights(name, getattr(hf, built_as, hf.AutoModel), config, trust)
