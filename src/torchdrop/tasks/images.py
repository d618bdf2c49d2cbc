"""Classification and regression of images."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from statistics import median
from typing import Any

import torch
from PIL import Image
from torch.utils.data import Dataset
from transformers import (
    MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING,
    AutoImageProcessor,
    AutoModelForImageClassification,
)

from torchdrop.data.examples import Examples
from torchdrop.data.images import image_size, load_image
from torchdrop.errors import TorchdropError
from torchdrop.tasks.augment import Augmenter
from torchdrop.tasks.pretrained import load_classifier, loading
from torchdrop.tasks.scratch import is_scratch
from torchdrop.tasks.scratch_images import LARGEST_SIDE, build_image_model
from torchdrop.tasks.targets import Targets
from torchdrop.tasks.task import Encoded, HeadTask, Options, Recipe

_PIXELS_AT_ONCE = 2**24


class _Rows(Dataset[dict[str, Any]]):
    """Makes each row when asked, so that a million images cost no more than their names."""

    def __init__(self, split: Examples, encode: Callable[[Sequence[Any]], list[Any]]) -> None:
        self.split, self.encode = split, encode

    def __len__(self) -> int:
        return len(self.split)

    def __getitem__(self, row: int) -> dict[str, Any]:
        (label,) = self.encode([self.split.targets[row]])
        return {"image": self.split.inputs[row][0], "where": self.split.where(row), "labels": label}


class ImageTask(HeadTask):
    def __init__(self, name: str, targets: Targets, train: Examples, options: Options) -> None:
        self.targets = targets
        if is_scratch(name, "images"):
            side = options.image_size or min(_usual_side(train), LARGEST_SIDE)
            self.model, self.processor, self.recipe = build_image_model(
                name, side, targets.config()
            )
        else:
            self._load(name, options)
        self.augment = options.augment or self.recipe.augment
        self.augmenter = Augmenter(self.augment, self._blank().shape[-1])
        self.augments = bool(self.augmenter.steps)

    def _load(self, name: str, options: Options) -> None:
        self.model = load_classifier(
            name,
            AutoModelForImageClassification,
            MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING,
            "images",
            self.targets.config(),
            options.trust_remote_code,
        )
        self.processor = load_processor(name, options.trust_remote_code)
        if options.image_size is not None:
            self._resize(name, options.image_size)
        # BatchNorm networks need larger steps than Transformers can stand.
        batch_norm = any(isinstance(m, torch.nn.BatchNorm2d) for m in self.model.modules())
        lr = 1e-3 if batch_norm else 5e-5
        self.recipe = Recipe(lr=lr, epochs=3, batch_size=32, weight_decay=0.01)

    def _resize(self, name: str, side: int) -> None:
        own, kind = self._blank().shape[-1], type(self.processor)
        if timm := getattr(self.model.config, "pretrained_cfg", None):
            timm.update(input_size=[3, side, side], test_input_size=[3, side, side])
            self.processor = kind(pretrained_cfg=timm)
        else:
            values = self.processor.to_dict()
            for key in ("size", "crop_size"):
                if values.get(key):
                    values[key] = {k: round(v * side / own) for k, v in values[key].items() if v}
            self.processor = kind.from_dict(values)
        try:
            with torch.no_grad():
                self.model(pixel_values=self._blank())
        except (RuntimeError, ValueError, AssertionError):
            raise TorchdropError(
                f"{name} was trained on images of {own} pixels, and cannot read {side}. "
                "Leave out --image-size, or choose a checkpoint of that size."
            ) from None

    def _blank(self) -> torch.Tensor:
        return self.processor([Image.new("RGB", (64, 64))], return_tensors="pt")["pixel_values"]

    def chosen(self) -> dict[str, Any]:
        return {"augment": self.augment}

    def encode(self, split: Examples, notes: list[str]) -> Encoded:
        return Encoded(_Rows(split, self.targets.encode))

    def collate(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        return {
            "pixel_values": to_pixels(self.processor, map(self._image, rows)),
            "labels": torch.tensor([row["labels"] for row in rows]),
        }

    def _image(self, row: dict[str, Any]) -> Image.Image:
        image = load_image(row["image"], row["where"])
        return self.augmenter(image, row["seed"]) if "seed" in row else image


def load_processor(name: str, trust: bool) -> Any:
    with loading(name):
        return AutoImageProcessor.from_pretrained(name, trust_remote_code=trust)


def to_pixels(processor: Any, images: Iterable[Image.Image]) -> torch.Tensor:
    """Photos are scaled a few at a time, since a whole batch of them would take gigabytes."""
    waiting: list[Image.Image] = []
    done, held = [], 0
    for image in images:
        if held > _PIXELS_AT_ONCE:
            done.append(processor(waiting, return_tensors="pt")["pixel_values"])
            waiting, held = [], 0
        waiting.append(image)
        held += image.width * image.height
    return torch.cat([*done, processor(waiting, return_tensors="pt")["pixel_values"]])


def _usual_side(train: Examples) -> int:
    rows = range(0, len(train), max(1, len(train) // 200))
    return int(median(min(image_size(train.inputs[i][0], train.where(i))) for i in rows))
