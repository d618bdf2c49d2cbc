"""A model as a task loads it for training, with what makes its batches and reads its outputs."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torchdrop.data.examples import Examples
from torchdrop.errors import TorchdropError
from torchdrop.tasks.defaults import TrainingDefaults
from torchdrop.tasks.pretrained import find_last_linear, quietly

LossFn = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class EncodedSplit:
    """A split as the Trainer reads it."""

    rows: Any
    lengths: list[int] | None = None
    """Each row's number of tokens, or None where all rows cost the same."""
    ties: list[int] | None = None
    """Orders the rows of one length, so that both sides of a translation need little padding."""
    references: list[str] = field(default_factory=list)
    """The texts that generated ones are scored against."""


@dataclass(frozen=True)
class ProbeFit:
    """How a probe answers each training row, in order, when it is fitted on the other folds.

    Both arrays have the shapes of a Trainer's prediction, so ``TaskModel.answers`` takes this.
    """

    logits: Any
    labels: Any
    class_names: EncodedSplit | None = None
    """Each class's name as a row of that class, if the probe was the better for them."""
    used_unlabelled: bool = False

    @property
    def predictions(self) -> Any:
        return self.logits

    @property
    def label_ids(self) -> Any:
        return self.labels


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

    @abstractmethod
    def encode(self, split: Examples, notes: list[str]) -> EncodedSplit:
        """Do the work that need not be repeated in every epoch, such as tokenising."""

    @abstractmethod
    def collate(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        """Return the model's keyword arguments for a batch, ``labels`` among them."""

    def loss_fn(self, train: Examples, balanced: bool, smoothing: float) -> LossFn | None:
        """Return the loss to regularise, or None for the model's own."""
        return None

    @abstractmethod
    def answers(self, prediction: Any, split: EncodedSplit) -> dict[str, Any]:
        """Return the arrays that the task's metrics read, each with one entry for each row.

        ``prediction`` holds the Trainer's ``predictions`` and ``label_ids`` for the split.
        """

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

    def fit_probe(
        self, train: Examples, encoded: EncodedSplit, seed: int, unlabelled: Examples | None = None
    ) -> ProbeFit:
        """Fit a probe, and put it into the model. Call it before a method is applied.

        Args:
            train: The training rows.
            encoded: What ``encode`` made of them.
            seed: Chooses the folds. No global random stream is used.
            unlabelled: Rows that the probe may learn from too, if a row has one class.

        Raises:
            TorchdropError: If ``probe_problem`` names a problem.
        """
        raise TorchdropError(self.probe_problem())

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
