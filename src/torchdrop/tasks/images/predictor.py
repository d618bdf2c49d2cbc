"""Runs a saved image model over new images."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from transformers import AutoModelForImageClassification

from torchdrop.data.image_depth import scale_problem
from torchdrop.data.images import deep_levels, load_image
from torchdrop.errors import warn
from torchdrop.tasks.common.labelled.heads import Head
from torchdrop.tasks.common.labelled.model import LabelledPredictor
from torchdrop.tasks.images.model import load_processor, to_pixels
from torchdrop.tasks.predictor import Inputs

_UNCLEAR_SCALE = (
    "Some 16-bit or float images are nearly black, or are clipped, on the scale that the model was "
    "trained with. If they have another scale, convert them to 8 bits."
)


class ImagePredictor(LabelledPredictor):
    auto_class = AutoModelForImageClassification

    def __init__(
        self, folder: str, head: type[Head], settings: Mapping[str, Any], trust: bool
    ) -> None:
        super().__init__(folder, head, settings, trust)
        self.processor, self._white = load_processor(folder, trust), settings.get("white_level")

    def collate(self, inputs: Inputs) -> Any:
        if scale_problem(deep_levels(source for (source,) in inputs), self._white):
            warn(_UNCLEAR_SCALE)
        images = (load_image(source, "An image", self._white) for (source,) in inputs)
        return {"pixel_values": to_pixels(self.processor, images)}
