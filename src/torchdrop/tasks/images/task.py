"""The image tasks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchdrop.data.corpus import Corpus
from torchdrop.data.examples import readable_images
from torchdrop.data.image_depth import scale_problem
from torchdrop.data.images import deep_levels
from torchdrop.data.table import Table
from torchdrop.data.unlabelled import read_unlabelled
from torchdrop.errors import TorchdropError
from torchdrop.settings import Settings, TrainingSettings
from torchdrop.tasks.base import InputsByRow
from torchdrop.tasks.common.encoders import DINO, RESNET, Encoder
from torchdrop.tasks.common.labelled.kinds import KINDS
from torchdrop.tasks.common.labelled.reading import IMAGE
from torchdrop.tasks.common.labelled.task import LabelledTask
from torchdrop.tasks.images.scratch import IMAGE_MODELS, build_image_model

if TYPE_CHECKING:
    from torchdrop.tasks.model import TaskModel
    from torchdrop.tasks.predictor import Predictor

_CIFAR_SIDE = 32


class ImageTask(LabelledTask):
    modality = IMAGE
    input_flags = ("augment", "image_size", "white_level")
    built_in_models = IMAGE_MODELS
    hub_pipeline = "image-classification"
    purpose = "reads images"
    example_model = "scratch/resnet18"

    def check_data(self, corpus: Corpus, settings: Settings) -> None:
        sources = (source for split in corpus.splits.values() for (source,) in split.inputs)
        problem = scale_problem(deep_levels(sources), settings.white_level)
        if problem and settings.white_level is not None:
            corpus.notes.append(
                f"{settings.train}: with --white-level {settings.white_level:g}, some images are "
                "clipped, or most are nearly black."
            )
        elif problem:
            raise TorchdropError(
                f"{settings.train}: {problem}. Pass --white-level, such as 4095 for 12 bits. "
                "Values below 0 will be black."
            )

    def read_unlabelled(
        self, path: Path, trained: Sequence[str], text: Sequence[str]
    ) -> tuple[Table, tuple[int, ...]]:
        return read_unlabelled(path, trained, True, text)

    def arrange_inputs(self, table: Table, inputs: InputsByRow, notes: list[str]) -> InputsByRow:
        rows, sources = list(inputs), [source for (source,) in inputs.values()]
        readable = readable_images(table.path, sources, lambda i: table.where(rows[i]), notes)
        return {rows[i]: inputs[rows[i]] for i in readable}

    def suggest_encoders(self, corpus: Corpus) -> tuple[Sequence[Encoder], str]:
        return (RESNET, DINO) if find_spec("timm") else (DINO,), "It is pretrained on photos."

    def describe_settings(self, settings: TrainingSettings) -> dict[str, str]:
        names = [name for name in settings.augment if name != "none"]
        return {"Augment": ", ".join(names)} if names else {}

    def load_model(self, settings: TrainingSettings, corpus: Corpus) -> TaskModel:
        from torchdrop.tasks.images.model import ImageModel

        head = self.kind.head_class().for_corpus(corpus)
        return ImageModel(settings, head, corpus.splits["train"])

    def build_without_data(self, name: str) -> Any:
        from torchdrop.tasks.common.labelled.heads import TWO_CLASSES

        return build_image_model(name, _CIFAR_SIDE, TWO_CLASSES.config())[0]

    def load_predictor(self, folder: str, settings: Mapping[str, Any], trust: bool) -> Predictor:
        from torchdrop.tasks.images.predictor import ImagePredictor

        return ImagePredictor(folder, self.kind.head_class(), settings, trust)


IMAGE_TASKS = tuple(map(ImageTask, KINDS))
