"""Tiny real models, saved as folders, and data that they learn within a second."""

import csv
import random

import numpy as np
import torch
import transformers as hf
from PIL import Image

FILLER = ["the", "a", "film", "was", "very", "plot", "and", "it"]
CUES = {"bad": "awful", "fair": "okay", "good": "great"}
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]


def save_text_model(folder, family="bert"):
    vocab = {word: i for i, word in enumerate([*SPECIAL, *FILLER, *CUES.values()])}
    tokenizer = hf.BertTokenizer(vocab=vocab)
    torch.manual_seed(0)
    if family == "gpt2":
        config = hf.GPT2Config(
            vocab_size=len(vocab), n_embd=16, n_layer=2, n_head=2, n_positions=32
        )
        config.bos_token_id = config.eos_token_id = 3
        tokenizer.pad_token, tokenizer.eos_token = None, "[SEP]"
    else:
        config = hf.BertConfig(
            vocab_size=len(vocab),
            hidden_size=16,
            num_hidden_layers=2,
            num_attention_heads=2,
            intermediate_size=32,
            max_position_embeddings=32,
            initializer_range=0.1,
        )
    hf.AutoModel.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_image_model(folder, family):
    torch.manual_seed(0)
    if family == "timm":
        config = hf.TimmWrapperConfig(architecture="test_resnet", num_labels=5)
        config.pretrained_cfg = {"input_size": [3, 32, 32], "crop_pct": 1.0}
        hf.TimmWrapperForImageClassification(config).save_pretrained(folder)
        return folder
    config = hf.ViTConfig(
        hidden_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=32,
        image_size=8,
        patch_size=4,
        num_labels=5,
    )
    hf.ViTForImageClassification(config).save_pretrained(folder)
    hf.ViTImageProcessor(size={"height": 8, "width": 8}).save_pretrained(folder)
    return folder


def write_reviews(path, count=60, seed=0, labels=None):
    """Each review holds one word that gives its label away. ``labels`` renames the labels."""
    rng, rows = random.Random(seed), []
    for i in range(count):
        label = list(CUES)[i % 3]
        words = rng.choices(FILLER, k=rng.randint(2, 8))
        words.insert(rng.randint(0, len(words)), CUES[label])
        rows.append((" ".join(words), labels[label] if labels else label))
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *rows])
    return rows


def write_colours(folder, each=10):
    rng = np.random.default_rng(0)
    for channel, name in enumerate(["red", "green", "blue"]):
        (folder / name).mkdir(parents=True)
        for i in range(each):
            pixels = rng.integers(0, 100, (8, 8, 3), dtype=np.uint8)
            pixels[..., channel] += 150
            Image.fromarray(pixels).save(folder / name / f"{i}.png")
    return folder
