"""The translation task."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torchdrop.data.columns import Roles
from torchdrop.data.corpus import Corpus
from torchdrop.data.examples import Examples, take_examples
from torchdrop.data.readers import read_pairs
from torchdrop.data.table import Table
from torchdrop.errors import TorchdropError
from torchdrop.settings import TrainingSettings
from torchdrop.tasks.base import DataSource, InputsByRow, Task
from torchdrop.tasks.common.encoders import Encoder
from torchdrop.tasks.outcomes import RowOutcome, input_text
from torchdrop.tasks.translation.bleu import TRANSLATION_METRICS
from torchdrop.tasks.translation.scratch import TRANSFORMERS, build_transformer
from torchdrop.tasks.translation.subwords import find_scheme

if TYPE_CHECKING:
    from torchdrop.tasks.model import TaskModel
    from torchdrop.tasks.predictor import Predictor


def _with_whole_words(
    splits: dict[str, Examples], languages: Sequence[str], notes: list[str]
) -> dict[str, Examples]:
    """Join the subwords of each side. A split in which none shows follows the other splits."""
    sides = [{name: [text for (text,) in s.inputs] for name, s in splits.items()}]
    sides.append({name: split.targets for name, split in splits.items()})
    for language, side in zip(languages, sides, strict=True):
        schemes = {name: find_scheme(texts) for name, texts in side.items()}
        if usual := next(filter(None, schemes.values()), None):
            notes.append(
                f"Joined the subwords of {language!r} at {usual[0]}, to score whole words."
            )
            for name, texts in side.items():
                mark, join = schemes[name] or usual
                side[name] = [join(text) if mark in text else text for text in texts]
    return {
        name: replace(split, inputs=[(text,) for text in sides[0][name]], targets=sides[1][name])
        for name, split in splits.items()
    }


class TranslationTask(Task):
    name = "translation"
    modality = "text"
    metrics = TRANSLATION_METRICS
    flags = (
        *("source", "target", "prefix", "beams", "vocab_size", "bleu_tokenize"),
        *("max_length", "batch_tokens", "label_smoothing"),
    )
    built_in_models = tuple(TRANSFORMERS)
    hub_pipeline = "translation"
    purpose = "translates"
    example_model = "scratch/transformer"

    def recognises(self, source: DataSource) -> bool:
        return source.languages is not None

    def read(self, source: DataSource) -> Corpus:
        if (languages := source.languages) is None:
            raise TorchdropError(
                "Translation needs both --source and --target: two file endings, or two columns."
            )
        notes: list[str] = []
        splits = {}
        for name, path in source.paths.items():
            table = read_pairs(path, languages)
            original, translated = map(table.find, languages)
            if original == translated:
                raise TorchdropError("--source and --target must each name a different column.")
            notes += table.notes
            splits[name] = take_examples(table, Roles((original,), translated), False, notes)
        if not source.as_written:
            splits = _with_whole_words(splits, languages, notes)
        return Corpus(splits, self.name, self.modality, [languages[0]], languages[1], None, notes)

    def arrange_inputs(self, table: Table, inputs: InputsByRow, notes: list[str]) -> InputsByRow:
        if scheme := find_scheme([text for (text,) in inputs.values()]):
            inputs = {row: (scheme[1](text),) for row, (text,) in inputs.items()}
        return inputs

    def describe_data(self, corpus: Corpus) -> dict[str, str]:
        return {"Task": f"translation from {corpus.input_columns[0]!r} to {corpus.label_column!r}"}

    def suggest_encoders(self, corpus: Corpus) -> tuple[Sequence[Encoder], str]:
        if corpus.input_columns[0] == "en" and corpus.label_column in ("de", "fr", "ro"):
            return [
                Encoder("google-t5/t5-small")
            ], "It is small, and was trained to translate this pair."
        return [Encoder("scratch/transformer")], (
            "It learns any pair from nothing. A model that was trained on this pair, such as one "
            "of Helsinki-NLP's opus-mt, will do far better: pass it as --model."
        )

    def describe_settings(self, settings: TrainingSettings) -> dict[str, str]:
        return {"Prefix": repr(settings.prefix)} if settings.prefix else {}

    def describe_result(self, result: Mapping[str, Any]) -> dict[str, str]:
        return {"BLEU": f"{result['bleu_signature']}, beam {result['settings']['beams']}"}

    def outcomes(
        self, corpus: Corpus, examples: Examples, answers: Mapping[str, Any]
    ) -> list[RowOutcome]:
        """A sentence's error is what its chrF lacks of 100. BLEU is 0 for too many sentences."""
        chrf = next(metric for metric in self.metrics if metric.name == "chrf")
        return [
            RowOutcome(
                examples.numbers[i],
                input_text(examples, i),
                reference,
                str(answers["predicted"][i]) if "predicted" in answers else None,
                error=100 - (chrf.compute(answers["chrf"][i : i + 1]) or 0.0),
            )
            for i, reference in enumerate(examples.targets)
        ]

    def load_model(self, settings: TrainingSettings, corpus: Corpus) -> TaskModel:
        from torchdrop.tasks.translation.model import TranslationModel

        return TranslationModel(settings, corpus)

    def build_without_data(self, name: str) -> Any:
        return build_transformer(name, [], None)[0]

    def load_predictor(self, folder: str, settings: Mapping[str, Any], trust: bool) -> Predictor:
        from torchdrop.tasks.translation.predictor import TranslationPredictor

        return TranslationPredictor(folder, settings, trust)
