"""Tiny instances of real model classes, and batches for them."""

import tokenizers
import torch
import transformers as hf
from torch import nn

if not hasattr(hf.PreTrainedModel, "activation_checkpointing_enable"):  # its name in 5.17
    hf.PreTrainedModel.activation_checkpointing_enable = (
        hf.PreTrainedModel.gradient_checkpointing_enable
    )

VOCAB, WIDTH, LAYERS, HEADS, CLASSES = 60, 16, 3, 2, 3
PAD, BOS, EOS = 0, 1, 2
_IDS = {"vocab_size": VOCAB, "pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS}
_SIZES = {
    "hidden_size": WIDTH,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "intermediate_size": 24,
    "initializer_range": 0.2,
}


def _config(family, p):
    bert = {"hidden_dropout_prob": p, "attention_probs_dropout_prob": p, "num_labels": CLASSES}
    match family:
        case "bert":
            return hf.BertConfig(**_IDS, **_SIZES, **bert)
        case "roberta":
            return hf.RobertaConfig(**_IDS, **_SIZES, **bert)
        case "xlm-roberta":
            return hf.XLMRobertaConfig(**_IDS, **_SIZES, **bert)
        case "vit":
            return hf.ViTConfig(**_SIZES, **bert, image_size=16, patch_size=4)
        case "distilbert":
            rates = dict.fromkeys(("dropout", "attention_dropout", "seq_classif_dropout"), p)
            sizes = {"dim": WIDTH, "n_layers": LAYERS, "n_heads": HEADS, "hidden_dim": 24}
            return hf.DistilBertConfig(
                **_IDS, **sizes, **rates, num_labels=CLASSES, initializer_range=0.2
            )
        case "modernbert":
            rates = {f"{at}_dropout": p for at in ("attention", "embedding", "mlp", "classifier")}
            ids = {"cls_token_id": BOS, "sep_token_id": EOS}
            return hf.ModernBertConfig(**_IDS, **ids, **_SIZES, **rates, num_labels=CLASSES)
        case "gpt2":
            rates = {f"{at}_pdrop": p for at in ("attn", "embd", "resid")}
            sizes = {"n_embd": WIDTH, "n_layer": LAYERS, "n_head": HEADS}
            return hf.GPT2Config(**_IDS, **sizes, **rates, initializer_range=0.2)
        case "llama":
            return hf.LlamaConfig(**_IDS, **_SIZES, num_key_value_heads=1, attention_dropout=p)
        case "t5":
            sizes = {"d_model": WIDTH, "d_kv": 8, "d_ff": 24, "num_layers": LAYERS}
            return hf.T5Config(
                **_IDS, **sizes, num_heads=HEADS, dropout_rate=p, decoder_start_token_id=PAD
            )
        case "bart":
            rates = dict.fromkeys(("dropout", "attention_dropout", "activation_dropout"), p)
            each = {"layers": LAYERS, "attention_heads": HEADS, "ffn_dim": 24}
            sizes = {f"{side}_{k}": v for side in ("encoder", "decoder") for k, v in each.items()}
            return hf.BartConfig(**_IDS, **sizes, **rates, d_model=WIDTH, init_std=0.2)
        case "resnet":
            sizes = {"embedding_size": 8, "hidden_sizes": [8, 8, 16], "depths": [2, 2, 2]}
            return hf.ResNetConfig(**sizes, layer_type="basic", num_labels=CLASSES)
    raise KeyError(family)


CAUSAL, SEQ2SEQ, VISION = ("gpt2", "llama"), ("t5", "bart"), ("vit", "resnet")
ENCODERS = ("bert", "roberta", "distilbert", "modernbert")
TRANSFORMERS = (*ENCODERS, *CAUSAL, *SEQ2SEQ, "vit")


def build(family, dropout=0.1, auto=None, attention=None, **settings):
    """A model in training mode. The same arguments give the same weights."""
    config = _config(family, float(dropout))
    for name, value in settings.items():
        setattr(config, name, value)
    if auto is None:
        auto = hf.AutoModelForSequenceClassification
        auto = hf.AutoModelForCausalLM if family in CAUSAL else auto
        auto = hf.AutoModelForSeq2SeqLM if family in SEQ2SEQ else auto
        auto = hf.AutoModelForImageClassification if family in VISION else auto
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return auto.from_config(config, attn_implementation=attention).train()


def tokenizer():
    """Its words are t0, t1 and so on."""
    backend = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"t{i}": i for i in range(VOCAB)}, "t3")
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="t0", eos_token="t2")


def tokens(size, length, generator):
    """Rows of ``BOS ... EOS``, padded on the right. The first has full length."""
    ids = torch.randint(3, VOCAB, (size, length), generator=generator)
    lengths = length - torch.arange(size) % 3
    mask = torch.arange(length) < lengths[:, None]
    ids[:, 0], ids[torch.arange(size), lengths - 1] = BOS, EOS
    return ids.masked_fill(~mask, PAD), mask.long()


def batch(family, size=4, length=9, seed=0):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(CLASSES, (size,), generator=generator)
    if family in VISION:
        side = 16 if family == "vit" else 64
        images = torch.randn(size, 3, side, side, generator=generator)
        return {"pixel_values": images, "labels": labels}
    ids, mask = tokens(size, length, generator)
    if family in CAUSAL:
        labels = ids.masked_fill(mask == 0, -100)
    elif family in SEQ2SEQ:
        target, real = tokens(size, length - 2, generator)
        labels = target.masked_fill(real == 0, -100)
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def mlp(dropout=0.0):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        layers = (nn.Linear(6, 32), nn.Tanh(), nn.Dropout(dropout), nn.Linear(32, CLASSES))
        return nn.Sequential(*layers)
