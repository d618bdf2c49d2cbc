"""Classification and regression of images."""

from __future__ import annotations

from statistics import median
from typing import Any

import torch
from transformers import (
    MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING,
    AutoImageProcessor,
    AutoModelForImageClassification,
)

from torchdrop.data.examples import Examples
from torchdrop.data.images import image_size, load_image
from torchdrop.tasks.pretrained import load_classifier, loading
from torchdrop.tasks.scratch import build_vit, is_scratch
from torchdrop.tasks.targets import Targets
from torchdrop.tasks.task import Encoded, Recipe, Task


class ImageTask(Task):
    def __init__(self, name: str, targets: Targets, train: Examples) -> None:
        self.targets = targets
        if is_scratch(name):
            rows = range(0, len(train), max(1, len(train) // 200))
            side = median(min(image_size(train.inputs[i][0], train.where(i))) for i in rows)
            self.model, self.processor, self.recipe = build_vit(name, int(side), targets.config())
            return
        self.model = load_classifier(
            name,
            AutoModelForImageClassification,
            MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING,
            "images",
            targets.config(),
        )
        with loading(name):
            self.processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        # BatchNorm networks need larger steps than Transformers can stand.
        batch_norm = any(isinstance(m, torch.nn.BatchNorm2d) for m in self.model.modules())
        lr = 1e-3 if batch_norm else 5e-5
        self.recipe = Recipe(lr=lr, epochs=3, batch_size=32, weight_decay=0.01)

    def encode(self, split: Examples, notes: list[str]) -> Encoded:
        rows = []
        for i, label in enumerate(self.targets.encode(split.targets)):
            image_size(split.inputs[i][0], split.where(i))  # a bad file stops the run now
            rows.append({"image": split.inputs[i][0], "where": split.where(i), "labels": label})
        return Encoded(rows)

    def collate(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        images = [load_image(row["image"], row["where"]) for row in rows]
        return {
            "pixel_values": self.processor(images, return_tensors="pt")["pixel_values"],
            "labels": torch.tensor([row["labels"] for row in rows]),
        }
