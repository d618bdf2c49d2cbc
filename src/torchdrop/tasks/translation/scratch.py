"""The built-in translation models."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from torchdrop.tasks.common.defaults import TrainingDefaults

_POSITIONS = 1024


class _Size(NamedTuple):
    width: int
    layers: int
    heads: int
    inner: int
    vocabulary: int
    dropout: float
    norm_first: bool
    defaults: TrainingDefaults


_QUICK = TrainingDefaults(
    lr=3e-3,
    epochs=10,
    batch_size=32,
    weight_decay=0.01,
    batch_tokens=1024,
    beta2=0.98,
    label_smoothing=0.1,
    fewest_updates=2000,
)
_FAIRSEQ = replace(
    _QUICK,
    lr=5e-4,
    epochs=50,
    batch_tokens=4096,
    weight_decay=1e-4,
    schedule="inverse-sqrt",
    warmup=4000,
    max_grad_norm=0.0,
)
_SMALL = replace(_QUICK, lr=1.5e-3, epochs=30, batch_tokens=2048)
# Pre-norm tolerates the high learning rate of a short run. The papers use post-norm.
TRANSFORMERS = {
    "scratch/transformer": _Size(128, 3, 4, 256, 4000, 0.1, True, _QUICK),
    "scratch/transformer-small": _Size(256, 4, 4, 1024, 8000, 0.2, True, _SMALL),
    "scratch/transformer-iwslt": _Size(512, 6, 4, 1024, 10_000, 0.3, False, _FAIRSEQ),
    "scratch/transformer-base": _Size(512, 6, 8, 2048, 32_000, 0.1, False, _FAIRSEQ),
}


def build_transformer(
    name: str, texts: Iterable[str], vocabulary: int | None
) -> tuple[Any, Any, TrainingDefaults]:
    """Return an encoder-decoder with one shared embedding, its tokenizer and its defaults."""
    from transformers import AutoConfig, AutoModelForSeq2SeqLM

    from torchdrop.tasks.translation.bpe import learn_bpe

    size = TRANSFORMERS[name]
    tokenizer = learn_bpe(texts, vocabulary or size.vocabulary)
    stack = {"layers": size.layers, "attention_heads": size.heads, "ffn_dim": size.inner}
    # Both are the plain Transformer with sinusoidal positions, and differ in where they normalise.
    config = AutoConfig.for_model(
        "pegasus" if size.norm_first else "marian",
        vocab_size=len(tokenizer),
        d_model=size.width,
        **{f"{side}_{k}": v for side in ("encoder", "decoder") for k, v in stack.items()},
        dropout=size.dropout,
        activation_function="relu",
        max_position_embeddings=_POSITIONS,
        scale_embedding=True,
        init_std=size.width**-0.5,
        pad_token_id=tokenizer.pad_token_id,
        eos_token_id=tokenizer.eos_token_id,
        decoder_start_token_id=tokenizer.eos_token_id,
        forced_eos_token_id=None,
    )
    return AutoModelForSeq2SeqLM.from_config(config), tokenizer, size.defaults
