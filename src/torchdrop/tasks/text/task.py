"""The text tasks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torchdrop.data.corpus import Corpus
from torchdrop.settings import TrainingSettings
from torchdrop.tasks.common.labelled.kinds import KINDS
from torchdrop.tasks.common.labelled.reading import TEXT
from torchdrop.tasks.common.labelled.task import LabelledTask

if TYPE_CHECKING:
    from torchdrop.tasks.model import TaskModel
    from torchdrop.tasks.predictor import Predictor


class TextTask(LabelledTask):
    modality = TEXT
    input_flags = ("max_length", "batch_tokens", "prefix")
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
        return {"Prefix": repr(settings.prefix)} if settings.prefix else {}

    def load_model(self, settings: TrainingSettings, corpus: Corpus) -> TaskModel:
        from torchdrop.tasks.text.model import TextModel

        head = self.kind.head_class().for_corpus(corpus)
        return TextModel(settings, head, pairs=len(corpus.input_columns) == 2)

    def load_predictor(self, folder: str, settings: Mapping[str, Any], trust: bool) -> Predictor:
        from torchdrop.tasks.text.predictor import TextPredictor

        return TextPredictor(folder, self.kind.head_class(), trust)


TEXT_TASKS = tuple(map(TextTask, KINDS))
