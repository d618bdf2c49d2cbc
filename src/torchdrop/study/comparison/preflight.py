"""Tries every arm on the real model before any run starts, and times it."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

import numpy as np
import torch

import torchdrop as td
from torchdrop.data.corpus import Corpus
from torchdrop.engine.patching import randomness
from torchdrop.errors import DivergedError, TorchdropError
from torchdrop.plugins import load_plugins
from torchdrop.settings import Settings
from torchdrop.study.comparison.arms import family
from torchdrop.study.timing import Speed, measure_speed, method_fits
from torchdrop.training.reporter import Reporter
from torchdrop.training.setup import set_up
from torchdrop.training.timetable import Timetable

# From each group, the first method that fits the model is suggested.
_SUGGESTED = (
    ("unidrop", "dropblock", "dropout:p=0.1"),
    ("droppath",),
    ("moredrop", "dropblock+moredrop", "moredrop:p=0.1"),
    ("moredropl",),
    ("rdrop", "dropblock+rdrop", "rdrop:p=0.1"),
)
_FOR_UNLABELLED = ("unidrop:structure=0+consistency", "dropblock+consistency", "consistency:p=0.1")
_SECONDS_TO_SET_UP = 2
_SECONDS_TO_COMPILE = 60
"""A guess, for each shape of batch. Steps are timed uncompiled."""


class Preflight:
    """The model and data of a comparison, on which methods are tried without training."""

    def __init__(self, settings: Settings, corpus: Corpus, reporter: Reporter) -> None:
        load_plugins(settings.plugin)
        self.training = set_up(replace(settings, method="default"), corpus, reporter)
        self.model = self.training.task_model.model
        self._speeds: dict[str, Speed | None] = {}

    @property
    def model_bytes(self) -> int:
        return sum(p.numel() * p.element_size() for p in self.model.parameters())

    def suggest(self) -> list[str]:
        """Return a few methods that apply to the model without an error or a warning."""
        groups = [*_SUGGESTED, _FOR_UNLABELLED] if self.training.unlabelled else _SUGGESTED
        fits = partial(method_fits, self.training)
        firsts = (next(filter(fits, group), None) for group in groups)
        return [spec for spec in firsts if spec]

    def check(self, arms: list[str]) -> None:
        """Raise one ``TorchdropError`` that lists the arms that cannot be applied, if any."""
        problems: dict[str, str] = {}
        for arm in arms:
            try:
                td.apply(self.model, arm, loss_fn=self.training.loss_fn).remove()
            except TorchdropError as error:
                problems.setdefault(str(error), arm)
        if problems:
            raise TorchdropError("\n".join(f"{arm}: {why}" for why, arm in problems.items()))

    def has_noise(self) -> bool:
        """Whether the untouched model drops anything in training."""
        (batch, *_) = next(self.training.batches().from_step(0))
        batch = {name: value.to(self.model.device) for name, value in batch.items()}
        before = randomness.states(self.model), np.random.get_state(legacy=False)["state"]["pos"]
        with torch.no_grad():
            self.model.train()(**batch)
        numpy_drew = before[1] != np.random.get_state(legacy=False)["state"]["pos"]
        return numpy_drew or randomness.drew_since(self.model, before[0])

    def seconds(self, arm: str) -> float:
        """Estimate how long one run takes."""
        if (speed := self._speed(arm)) is None:
            return _SECONDS_TO_SET_UP
        training = self.training
        sizes = {name: len(split.rows) for name, split in training.splits.items()}
        evaluations = math.ceil(training.steps / Timetable(training).evaluation_period)
        during = sizes["eval"] * evaluations / (training.settings.beams or 1)  # these are greedy
        final = sum(sizes.values()) - sizes["train"]
        for_probe = 0 if training.probe is None else sizes["train"] + sizes["eval"]
        scoring = speed.row_seconds * (for_probe + during + final)
        graphs = max(1, len(training.shapes.widths)) if training.shapes else 0
        return (
            _SECONDS_TO_SET_UP
            + graphs * _SECONDS_TO_COMPILE
            + training.steps * speed.update_seconds
            + scoring
        )

    def seconds_to_score_a_row(self) -> float:
        """Estimate the time of one row's forward pass. It is infinite if it cannot be measured."""
        speed = self._speed("default")
        return math.inf if speed is None else speed.row_seconds

    def _speed(self, arm: str) -> Speed | None:
        """Measure an arm's speed. The settings of a sweep share one measurement."""
        name, _ = family(arm)
        if name not in self._speeds:
            settings = replace(self.training.settings, method=arm)
            try:
                self._speeds[name] = measure_speed(replace(self.training, settings=settings))
            except (RuntimeError, DivergedError):  # such as too little memory. Its runs will say so
                self._speeds[name] = None
        return self._speeds[name]
