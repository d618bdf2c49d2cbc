"""A whole task in one file: marking the words of a review that give its label away."""

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForTokenClassification

from torchdrop.data.corpus import Corpus
from torchdrop.data.examples import Examples
from torchdrop.scoring.metrics import Metric
from torchdrop.tasks.base import Task
from torchdrop.tasks.common.defaults import TrainingDefaults
from torchdrop.tasks.common.loading import load_config, load_weights
from torchdrop.tasks.common.tokenization import load_tokenizer
from torchdrop.tasks.model import EncodedSplit, TaskModel
from torchdrop.tasks.predictor import Predictor, RowPrediction


class MarkingTask(Task):
    """Its files end in .marked, and hold one review a line, with the marked words in capitals."""

    name, modality = "marking", "text"
    metrics = (Metric("mistakes", lambda wrong: float(wrong.mean()), ("wrong",), True, 1),)
    purpose, example_model = "marks words", "any BERT"

    def recognises(self, source):
        return source.paths["train"].suffix == ".marked"

    def read(self, source):
        splits = {}
        for name, path in source.paths.items():
            lines = path.read_text().splitlines()
            marks = [[int(word.isupper()) for word in line.split()] for line in lines]
            numbers = list(range(1, len(lines) + 1))
            splits[name] = Examples(path, [(line.lower(),) for line in lines], marks, numbers)
        return Corpus(splits, self.name, self.modality, ["text"], "marks", ["no", "yes"], [])

    def load_model(self, settings, corpus):
        return MarkingModel(settings.model)

    def load_predictor(self, folder, settings, trust):
        return MarkingPredictor(folder, trust)


class MarkingModel(TaskModel):
    defaults = TrainingDefaults(lr=0.02, epochs=5, batch_size=16, weight_decay=0.0)
    labels_tokens = True

    def __init__(self, name):
        config = load_config(name, False)
        self.model = load_weights(name, AutoModelForTokenClassification, config, False)
        self.processor = load_tokenizer(name, False)

    def encode(self, split, notes):
        ids = self.processor([text for (text,) in split.inputs], add_special_tokens=False).input_ids
        pairs = zip(ids, split.targets, strict=True)
        return EncodedSplit([{"input_ids": i, "labels": m} for i, m in pairs], list(map(len, ids)))

    def collate(self, rows):
        ids, labels = (
            pad_sequence([torch.tensor(row[name]) for row in rows], True, padding)
            for name, padding in (("input_ids", 0), ("labels", -100))
        )
        return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}

    def answers(self, prediction, split):
        predicted, truth = prediction.predictions.argmax(-1), prediction.label_ids
        return {"wrong": ((predicted != truth) & (truth != -100)).sum(1)}


class MarkingPredictor(Predictor):
    def __init__(self, folder, trust):
        super().__init__(folder, AutoModelForTokenClassification, trust)
        self.tokenizer = load_tokenizer(folder, trust)

    def predict(self, inputs, samples):
        return [RowPrediction(self._marked_words(text)) for (text,) in inputs]

    def _marked_words(self, text):
        batch = self.tokenizer(text, add_special_tokens=False, return_tensors="pt")
        marks = self.model(**batch.to(self.model.device)).logits[0].argmax(-1)
        return [word for word, mark in zip(text.split(), marks, strict=True) if mark]
