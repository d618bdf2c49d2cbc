"""Loads or builds an image classifier, and makes its batches."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset
from transformers import (
    MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING,
    AutoImageProcessor,
    AutoModelForImageClassification,
)

from torchdrop.data.examples import Examples
from torchdrop.data.images import deep_levels, image_size, load_image
from torchdrop.errors import TorchdropError
from torchdrop.settings import TrainingSettings
from torchdrop.tasks.common.defaults import TrainingDefaults, probe_defaults
from torchdrop.tasks.common.hub import local_folder
from torchdrop.tasks.common.labelled.heads import Head
from torchdrop.tasks.common.labelled.model import LabelledModel
from torchdrop.tasks.common.loading import find_last_linear, load_classifier, loading
from torchdrop.tasks.images.augment import Augmenter
from torchdrop.tasks.images.device_memory import DeviceImages
from torchdrop.tasks.images.memory import MOST_BYTES, ImageMemory, PackedPixels, pack
from torchdrop.tasks.images.scratch import IMAGE_MODELS, LARGEST_SIDE, build_image_model
from torchdrop.tasks.model import EncodedSplit, last_linear

_PIXELS_AT_ONCE = 2**24
_SHARP = 1.25
_USAGE = '''\
import torch
from PIL import Image, ImageOps
from transformers import AutoImageProcessor, AutoModelForImageClassification

folder = {folder!r}
processor = AutoImageProcessor.from_pretrained(folder{trust})
model = AutoModelForImageClassification.from_pretrained(folder{trust})


@torch.no_grad()
def predict(inputs):
    """Take a list of paths to images."""
    images = [ImageOps.exif_transpose(Image.open(path)) for path in inputs]
{depth}    images = [image.convert("RGBA") for image in images]
    images = [Image.alpha_composite(Image.new("RGBA", i.size, "white"), i) for i in images]
    batch = processor([image.convert("RGB") for image in images], return_tensors="pt")
    logits = model(pixel_values=batch["pixel_values"]).logits
    {answer}
'''
_DEPTH = """\
    for i, image in enumerate(images):
        if image.mode.startswith(("I", "F")):  # more than 8 bits
            pixels = torch.tensor(np.asarray(image, "float64")).nan_to_num() / {white:g}
            levels = (256 * pixels).clamp(0, 255).byte()
            images[i] = Image.fromarray(levels.numpy())
"""


class _Rows(Dataset[dict[str, Any]]):
    """A data set that holds only where its images are, so that a million fit in memory."""

    def __init__(self, split: Examples, encode: Callable[[Sequence[Any]], list[Any]]) -> None:
        self.split, self.encode = split, encode

    def __len__(self) -> int:
        return len(self.split)

    def __getitem__(self, row: int) -> dict[str, Any]:
        (label,) = self.encode([self.split.targets[row]])
        return {"image": self.split.inputs[row][0], "where": self.split.where(row), "labels": label}


class ImageModel(LabelledModel):
    def __init__(self, settings: TrainingSettings, head: Head, train: Examples) -> None:
        if settings.model in IMAGE_MODELS:
            side = settings.image_size or min(_median_side(train), LARGEST_SIDE)
            model, processor, self.defaults = build_image_model(settings.model, side, head.config())
        else:
            model, processor, self.defaults = _load_pretrained(settings, head)
        super().__init__(model, processor, head, settings)
        self._name, self._white = settings.model, settings.white_level
        self._first_images = [source for (source,) in train.inputs[:100]]
        if settings.head == "probe" and not self.probe_problem():
            self.defaults = probe_defaults(last_linear(model).in_features)
        self.augment = settings.augment or self.defaults.augment
        self.augmenter = Augmenter(self.augment, _blank_batch(processor).shape[-1])
        self.augments = bool(self.augmenter.steps)
        # Workers start anew in each epoch, and each would be given a copy.
        self._memory = ImageMemory(0 if settings.workers else MOST_BYTES)
        self._on_device: DeviceImages | None = None
        self._median_side = partial(_median_side, train)

    def resolved_settings(self) -> dict[str, Any]:
        return {"augment": self.augment}

    def encode(self, split: Examples, notes: list[str]) -> EncodedSplit:
        return EncodedSplit(_Rows(split, self.head.encode))

    def collate(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        return {
            "pixel_values": self._pixels(rows),
            "labels": torch.tensor([row["labels"] for row in rows]),
        }

    def collate_on_device(self, splits: Sequence[EncodedSplit]) -> Callable[..., Any] | None:
        black, white = (_blank_batch(self.processor, colour) for colour in ("black", "white"))
        # A small part of a photo would be blurred, once the photo has the model's size.
        if "resized-crop" in self.augment and self._median_side() > _SHARP * black.shape[-1]:
            return None
        kept = self._on_device = self._on_device or DeviceImages(black, white, self.model.device)
        rows = [split.rows[i] for split in splits for i in range(len(split.rows))]
        if not kept.keep(rows, self._pixels):
            return None
        return lambda rows: {
            "pixel_values": kept.pixels(rows, self.augment),
            "labels": torch.tensor([row["labels"] for row in rows]),
        }

    def probe_problem(self) -> str | None:
        if self._name in IMAGE_MODELS:
            return f"{self._name} starts from random weights, so it has no features to probe."
        layer = find_last_linear(self.model)
        if layer is None or layer.bias is None:
            return f"{self._name} does not end in a linear layer with a bias, as a probe must."
        return None

    def usage(self, folder: str) -> str:
        trust, answer = self.trust_argument(), self.head.answer_code
        white = self._white or max(
            (one.white for one in deep_levels(self._first_images)), default=0
        )
        depth = _DEPTH.format(white=white) if white else ""
        usage = _USAGE.format(folder=folder, trust=trust, answer=answer, depth=depth)
        return f"import numpy as np\n{usage}" if white else usage

    def _pixels(self, rows: list[dict[str, Any]]) -> torch.Tensor:
        memory = self._memory
        if "seed" in rows[0]:
            images = (self.augmenter(self._original(row), row["seed"]) for row in rows)
            return to_pixels(self.processor, images)
        found = [memory.get(row["image"], "processed") for row in rows]
        if new := [i for i, kept in enumerate(found) if kept is None]:
            images = (self._decode(rows[i]) for i in new)
            for i, pixels in zip(new, to_pixels(self.processor, images), strict=True):
                found[i] = pixels
                if memory.room > 0:
                    memory.keep(rows[i]["image"], "processed", pack(pixels))
        return torch.stack([x.unpack() if isinstance(x, PackedPixels) else x for x in found])

    def _original(self, row: dict[str, Any]) -> Image.Image:
        if (kept := self._memory.get(row["image"], "original")) is not None:
            return Image.fromarray(kept)
        image = self._decode(row)
        if self._memory.room > 0:
            self._memory.keep(row["image"], "original", np.asarray(image))
        return image

    def _decode(self, row: dict[str, Any]) -> Image.Image:
        return load_image(row["image"], row["where"], self._white)


def _load_pretrained(settings: TrainingSettings, head: Head) -> tuple[Any, Any, TrainingDefaults]:
    name, trust = settings.model, settings.trust_remote_code
    model = load_classifier(
        name,
        AutoModelForImageClassification,
        MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING,
        "images",
        head.config(),
        trust,
    )
    processor = load_processor(name, trust)
    if settings.image_size is not None:
        processor = _resized_processor(name, model, processor, settings.image_size)
    # BatchNorm networks need larger steps than Transformers can stand.
    batch_norm = any(isinstance(m, torch.nn.BatchNorm2d) for m in model.modules())
    lr = 1e-3 if batch_norm else 5e-5
    return model, processor, TrainingDefaults(lr=lr, epochs=3, batch_size=32, weight_decay=0.01)


def _resized_processor(name: str, model: Any, processor: Any, side: int) -> Any:
    """Return a processor for images of ``side`` pixels, if the model can read them."""
    own, kind = _blank_batch(processor).shape[-1], type(processor)
    if timm := getattr(model.config, "pretrained_cfg", None):
        timm.update(input_size=[3, side, side], test_input_size=[3, side, side])
        processor = kind(pretrained_cfg=timm)
    else:
        values = processor.to_dict()
        for key in ("size", "crop_size"):
            if values.get(key):
                values[key] = {k: round(v * side / own) for k, v in values[key].items() if v}
        processor = kind.from_dict(values)
    try:
        with torch.no_grad():
            model(pixel_values=_blank_batch(processor))
    except (RuntimeError, ValueError, AssertionError):
        raise TorchdropError(
            f"{name} was trained on images of {own} pixels, and cannot read {side}. "
            "Leave out --image-size, or choose a checkpoint of that size."
        ) from None
    return processor


def _blank_batch(processor: Any, colour: str = "black") -> torch.Tensor:
    return to_pixels(processor, [Image.new("RGB", (64, 64), colour)])


def load_processor(name: str, trust: bool) -> Any:
    with loading(name):
        return AutoImageProcessor.from_pretrained(
            local_folder(name, trust), trust_remote_code=trust
        )


def to_pixels(processor: Any, images: Iterable[Image.Image]) -> torch.Tensor:
    """Make a batch. Photos are scaled a few at a time, since all at once would take gigabytes."""
    waiting: list[Image.Image] = []
    done, held = [], 0
    for image in images:
        if held > _PIXELS_AT_ONCE:
            done.append(processor(waiting, return_tensors="pt")["pixel_values"])
            waiting, held = [], 0
        waiting.append(image)
        held += image.width * image.height
    return torch.cat([*done, processor(waiting, return_tensors="pt")["pixel_values"]])


def _median_side(train: Examples) -> int:
    rows = range(0, len(train), max(1, len(train) // 200))
    return int(median(min(image_size(train.inputs[i][0], train.where(i))) for i in rows))
