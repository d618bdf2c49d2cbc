"""Random changes to training images, by torchvision. They come before the model's own resizing."""

from __future__ import annotations

from collections.abc import Collection

import torch
from PIL import Image
from torchvision.transforms import v2


class Augmenter:
    """Applies the named changes in the usual order. ``side`` is that of the model's input."""

    def __init__(self, names: Collection[str], side: int) -> None:
        steps = {
            "resized-crop": v2.RandomResizedCrop(side),
            "crop": _padded_crop,
            "flip": v2.RandomHorizontalFlip(),
            "randaugment": v2.RandAugment(),
        }
        self.steps = [step for name, step in steps.items() if name in names]

    def __call__(self, image: Image.Image, seed: int) -> Image.Image:
        # torchvision draws from the global generator, which belongs to the noise.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            for step in self.steps:
                image = step(image)
        return image


def _padded_crop(image: Image.Image) -> Image.Image:
    """CIFAR's crop, which pads 32 pixels by 4, at any size."""
    padding = max(1, min(image.size) // 8)
    return v2.RandomCrop((image.height, image.width), padding=padding)(image)
