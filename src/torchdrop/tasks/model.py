"""A model as a task loads it for training, with what makes its batches and reads its outputs."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import Subset

from torchdrop.data.examples import Examples
from torchdrop.errors import TorchdropError
from torchdrop.settings import ReadAs
from torchdrop.tasks.common.defaults import TrainingDefaults
from torchdrop.tasks.common.loading import find_last_linear, quietly

LossFn = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class EncodedSplit:
    """A split, as the rows that ``TaskModel.collate`` takes."""

    rows: Any
    lengths: list[int] | None = None
    """Each row's number of tokens, or None where all rows cost the same."""
    ties: list[int] | None = None
    """Orders the rows of one length, so that both sides of a translation need little padding."""
    references: list[str] = field(default_factory=list)
    """The texts that generated ones are scored against."""

    def select(self, rows: Sequence[int]) -> EncodedSplit:
        def chosen(values: Any) -> Any:
            return values and [values[row] for row in rows]

        own = chosen(self.lengths), chosen(self.ties), chosen(self.references)
        return EncodedSplit(Subset(self.rows, rows), *own)


class Outputs(NamedTuple):
    """What a model returned for each row of a split, as arrays. Both are padded with -100."""

    predictions: Any
    """The logits, or the tokens that were generated."""
    label_ids: Any


def last_linear(model: Any) -> nn.Linear:
    """Return the linear layer that writes a classifier's logits.

    Raises:
        TorchdropError: If the model has no such layer.
    """
    if (layer := find_last_linear(model)) is not None:
        return layer
    raise TorchdropError(
        f"{type(model).__name__} does not end in a linear layer. Choose another --model."
    )


def head_input(model: nn.Module, batch: dict[str, Any]) -> Tensor:
    """Run the model, and return what its last linear layer receives."""
    seen: list[Tensor] = []
    with last_linear(model).register_forward_pre_hook(lambda _, args: seen.append(args[0])):
        model(**batch)
    return seen[-1]


class TaskModel(ABC):
    """A transformers model and its tokenizer or image processor, prepared for one corpus."""

    model: Any
    processor: Any
    defaults: TrainingDefaults
    generates = False
    """Whether it is scored on what ``generate`` writes, and not on its logits."""
    labels_tokens = False
    """Whether there is a label for each token, with -100 for those that do not count."""
    augments = False
    """Whether ``collate`` needs a ``seed`` in each training row."""
    readings: tuple[ReadAs, ...] = ()
    """The ways to read several columns that a probe should choose among. Its own comes first."""

    def read_as(self, reading: ReadAs) -> TaskModel:
        """Return a model that reads the columns in another way, with the same encoder object."""
        raise TypeError(f"{type(self).__name__} has one way to read a row.")

    @abstractmethod
    def encode(self, split: Examples, notes: list[str]) -> EncodedSplit:
        """Do the work that need not be repeated in every epoch, such as tokenising."""

    def training_rows(self, split: EncodedSplit) -> EncodedSplit:
        """Return the rows to train on, where they differ from those that are scored."""
        return split

    def defaults_for(self, train: EncodedSplit) -> TrainingDefaults:
        """Return the settings that suit the model on these training rows."""
        return self.defaults

    @abstractmethod
    def collate(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        """Return the model's keyword arguments for a batch, ``labels`` among them."""

    def collate_on_device(self, splits: Sequence[EncodedSplit]) -> Callable[..., Any] | None:
        """Put these training rows on the model's device, and return a ``collate`` that works there.

        Returns None if they stay on the host.
        """
        return None

    def padded(
        self, batch: dict[str, Tensor], width_for: Callable[[int], int]
    ) -> dict[str, Tensor]:
        """Pad a batch of tokens further, to the width that is given for its own."""
        has_token_labels = self.labels_tokens or self.generates
        names = [name for name in batch if name != "labels" or has_token_labels]
        width = width_for(max(batch[name].shape[-1] for name in names))
        fill = {"input_ids": self.processor.pad_token_id, "labels": -100}
        is_left = self.processor.padding_side == "left" and not has_token_labels

        def pad(name: str) -> Tensor:
            more = width - batch[name].shape[-1]
            return F.pad(batch[name], (more, 0) if is_left else (0, more), value=fill.get(name, 0))

        return batch | {name: pad(name) for name in names}

    def loss_fn(self, train: Examples, balanced: bool, smoothing: float) -> LossFn | None:
        """Return the loss to regularise, or None for the model's own."""
        return None

    @abstractmethod
    def answers(self, prediction: Outputs, split: EncodedSplit) -> dict[str, Any]:
        """Return the arrays that the task's metrics read, each with one entry for each row."""

    def result_fields(self, answers: dict[str, Any]) -> dict[str, Any]:
        """Return the task's own fields of ``result.json``, given the answers on eval."""
        return {}

    def generate(self, batch: dict[str, Tensor], final: bool) -> Tensor:
        """Write the output tokens. Evaluations before the ``final`` one may search less."""
        raise TypeError(f"{type(self).__name__} writes no text.")

    def probe_problem(self) -> str | None:
        """Return why this model cannot have a probe, as a sentence, or None if it can.

        A probe is a linear head that is fitted on the frozen model's features.
        """
        return "This task has no linear head to fit on frozen features."

    def embed(self, rows: list[dict[str, Any]]) -> Sequence[Tensor] | Tensor:
        """Return the frozen features of a batch of rows: one line for each label of each row."""
        return head_input(self.model, self.model_inputs(rows)).flatten(1)[:, None]

    def model_inputs(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        """Return a batch on the model's device, without its labels."""
        return {k: v.to(self.model.device) for k, v in self.collate(rows).items() if k != "labels"}

    def centre_features(self, centre: Tensor) -> None:  # noqa: B027 (optional)
        """Store the mean of the features, if the model subtracts it from them."""

    def head_tensors(self) -> list[Tensor]:
        """Return the weights and buffers that a probe sets."""
        return list(last_linear(self.model).parameters())

    def head_inputs(self, features: Tensor) -> Tensor:
        """Turn what ``embed`` returned into the last linear layer's input."""
        return features

    def probe_labels(self, train: Examples) -> tuple[Tensor, Tensor | None]:
        """Return the label of each line of features, and its weight if classes are balanced."""
        raise TorchdropError(self.probe_problem())

    def class_names(self, train: Examples) -> Examples | None:
        """Return each class's name as a row of that class, unless names cannot describe a row."""
        return None

    def encode_unlabelled(
        self,
        inputs: Sequence[tuple[Any, ...]],
        path: Path,
        notes: list[str],
        numbers: Sequence[int] | None = None,
    ) -> EncodedSplit:
        """Encode rows whose labels are all -100. ``collate`` takes them mixed with labelled rows.

        Messages name the rows by ``path``, and by their ``numbers`` in that file.

        Raises:
            TorchdropError: If this task cannot learn from rows without labels.
        """
        raise TorchdropError(
            "Rows without labels help only where each row or token has one class. "
            "Leave out --unlabelled."
        )

    @torch.no_grad()
    def apply_temperature(self, temperature: float) -> None:
        """Divide the logits by ``temperature`` for good, by scaling the last layer.

        Raises:
            TorchdropError: If the model does not predict classes, or ``temperature`` is not
                a positive number.
        """
        if self.generates or getattr(self.model.config, "problem_type", None) == "regression":
            raise TorchdropError("Only a model that predicts classes has a temperature.")
        if not 0 < temperature < math.inf:
            raise TorchdropError(f"A temperature must be above 0 and finite, not {temperature}.")
        for parameter in last_linear(self.model).parameters():
            parameter.div_(temperature)

    def set_threshold(self, threshold: float) -> None:
        """Give each label whose probability is above ``threshold``, where a row has several."""
        raise TypeError(f"{type(self).__name__} gives one label at a time.")

    def lines(self, outputs: Outputs) -> list[Any]:
        """Return each row's outputs as one line, or one for each word. Numbers keep their unit."""
        if self.labels_tokens:
            return [logits[labels != -100] for logits, labels in zip(*outputs, strict=True)]
        return list(outputs.predictions[:, None])

    def usage(self, folder: str) -> str:
        """Return Python code that loads the model saved in ``folder``, without torchdrop.

        The code defines ``predict``, which takes a list of inputs and returns their answers.
        """
        load = f"pipeline(model=folder{self.trust_argument()})"
        return f"from transformers import pipeline\n\nfolder = {folder!r}\npredict = {load}\n"

    def trust_argument(self) -> str:
        """Return the end of a loading call in ``usage``, if the model brings code of its own."""
        is_stock = type(self.model).__module__.startswith("transformers.")
        return "" if is_stock else ", trust_remote_code=True"

    def resolved_settings(self) -> dict[str, Any]:
        """Return the values that it uses for the task's own fields of ``Settings``."""
        return {}

    def save(self, folder: Path) -> None:
        """Write a plain Hugging Face folder. Call it once, when training and scoring are over."""
        with quietly():
            self.model.save_pretrained(folder)
            self.processor.save_pretrained(folder)
