"""Loads a model with no data at hand, for ``torchdrop inspect``."""

from __future__ import annotations

from typing import Any

import transformers as hf

from torchdrop.tasks import registry
from torchdrop.tasks.common.labelled.heads import TWO_CLASSES
from torchdrop.tasks.common.loading import load_classifier, load_config, load_weights


def load_without_data(name: str, trust: bool) -> Any:
    """Load a model by its name. One that writes text keeps its head; others get a classifier's."""
    if task := registry.built_in_task(name):
        return task.build_without_data(name)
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
            return load_classifier(name, auto_class, supported, reads, TWO_CLASSES.config(), trust)
    return load_weights(name, getattr(hf, built_as, hf.AutoModel), config, trust)
