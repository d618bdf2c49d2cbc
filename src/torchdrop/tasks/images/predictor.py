"""Runs a saved image model over new images."""

from __future__ import annotations

from typing import Any

from transformers import AutoModelForImageClassification

from torchdrop.data.images import load_image
from torchdrop.tasks.images.model import load_processor, to_pixels
from torchdrop.tasks.labelled.heads import Head
from torchdrop.tasks.labelled.model import LabelledPredictor
from torchdrop.tasks.predictor import Inputs


class ImagePredictor(LabelledPredictor):
    def __init__(self, folder: str, head: type[Head], trust: bool) -> None:
        super().__init__(folder, AutoModelForImageClassification, head, trust)
        self.processor = load_processor(folder, trust)

    def collate(self, inputs: Inputs) -> Any:
        images = (load_image(source, "An image") for (source,) in inputs)
        return {"pixel_values": to_pixels(self.processor, images)}
