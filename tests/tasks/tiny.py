"""Tiny real models, saved as folders, and data that they learn within a second."""

import csv
import json
import random

import numpy as np
import torch
import transformers as hf
from PIL import Image

from torchdrop.settings import Settings, TrainingSettings
from torchdrop.tasks.registry import load_model
from torchdrop.training.workbench import Workbench

FILLER = ["the", "a", "film", "was", "very", "plot", "and", "it"]
CUES = {"bad": "awful", "fair": "okay", "good": "great"}
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]


def build_task(model, corpus, max_length, **flags):
    """Load a model for a corpus, as a run with these flags would."""
    settings = Settings(
        model=model,
        train=corpus.splits["train"].path,
        method="none",
        max_length=max_length,
        **flags,
    )
    return load_model(settings, corpus)


def fit_probe(task_model, corpus, **flags):
    """Fit a probe on the training rows, put it into the model, and return it."""
    bench = Workbench(TrainingSettings(model="", method="none", **flags), corpus, task_model)
    bench.install(probe := bench.fit_probe(range(len(corpus.splits["train"]))))
    return probe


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


NUMBERS = {"eins": "one", "zwei": "two", "drei": "three", "vier": "four"}


def write_parallel(stem, count=120, seed=0):
    """German numbers and their English, word for word."""
    rng = random.Random(seed)
    sources = [rng.choices(list(NUMBERS), k=rng.randint(3, 5)) for _ in range(count)]
    pairs = [(" ".join(words), " ".join(NUMBERS[word] for word in words)) for words in sources]
    for language, lines in zip(("de", "en"), zip(*pairs, strict=True), strict=True):
        stem.with_suffix(f".{language}").write_text("\n".join(lines) + "\n")
    return pairs


def save_t5(folder):
    words = ["<pad>", "</s>", "<unk>", "▁", "▁say:", *(f"▁{w}" for p in NUMBERS.items() for w in p)]
    hf.T5Tokenizer(vocab=[(word, -1.0) for word in words], extra_ids=0).save_pretrained(folder)
    torch.manual_seed(0)
    config = hf.T5Config(
        vocab_size=len(words),
        d_model=16,
        d_kv=8,
        d_ff=32,
        num_layers=2,
        num_heads=2,
        decoder_start_token_id=0,
        task_specific_params={"translation_de_to_en": {"prefix": "say: "}},
    )
    hf.T5ForConditionalGeneration(config).save_pretrained(folder)
    return folder


def write_tagged(path, count=64):
    """Each review holds the cue of each of its labels, and may have none."""
    rng, rows = random.Random(0), []
    for i in range(count):
        labels = [label for bit, label in enumerate(CUES) if i >> bit & 1]
        words = [*rng.choices(FILLER, k=2), *(CUES[label] for label in labels)]
        rows.append({"text": " ".join(words), "labels": labels})
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows
