"""The text tasks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torchdrop.data.corpus import Corpus
from torchdrop.errors import TorchdropError
from torchdrop.settings import TrainingSettings
from torchdrop.tasks.common.labelled.kinds import KINDS
from torchdrop.tasks.common.labelled.reading import TEXT
from torchdrop.tasks.common.labelled.task import LabelledTask

if TYPE_CHECKING:
    from torchdrop.tasks.model import TaskModel
    from torchdrop.tasks.predictor import Predictor


class TextTask(LabelledTask):
    modality = TEXT
    input_flags = ("max_length", "batch_tokens", "prefix", "read_as", "features", "long_texts")
    hub_pipeline = "text-classification"
    purpose = "reads text"
    example_model = (
        "sentence-transformers/all-MiniLM-L6-v2. To translate, pass --source and --target"
    )
    reference_name = "TF-IDF"

    def reference_answers(self, corpus: Corpus) -> dict[str, Any]:
        from torchdrop.tasks.text.tfidf import tfidf_answers

        return tfidf_answers(corpus, self.kind.head_class().for_corpus(corpus))

    def describe_settings(self, settings: TrainingSettings) -> dict[str, str]:
        lines = {"Prefix": settings.prefix and repr(settings.prefix), "Read as": settings.read_as}
        return {topic: text for topic, text in lines.items() if text}

    def check_data(self, corpus: Corpus, settings: TrainingSettings) -> None:
        if settings.read_as not in (None, "document") and len(corpus.input_columns) != 2:
            raise TorchdropError(
                f"--read-as {settings.read_as} needs two text columns, and there are "
                f"{len(corpus.input_columns)}. Give --text twice, or leave out --read-as."
            )

    def load_model(self, settings: TrainingSettings, corpus: Corpus) -> TaskModel:
        from torchdrop.tasks.text.model import TextModel

        self.check_data(corpus, settings)
        head = self.kind.head_class().for_corpus(corpus)
        return TextModel(settings, head, len(corpus.input_columns))

    def load_predictor(self, folder: str, settings: Mapping[str, Any], trust: bool) -> Predictor:
        from torchdrop.tasks.text.predictor import TextPredictor

        return TextPredictor(folder, self.kind.head_class(), settings, trust)


TEXT_TASKS = tuple(map(TextTask, KINDS))
