"""Tries every arm on the real model before any run starts, and times it."""

from __future__ import annotations

import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch

import torchdrop as td
from torchdrop.data.corpus import Corpus
from torchdrop.errors import TorchdropError
from torchdrop.plugins import load_plugins
from torchdrop.settings import Settings
from torchdrop.study.comparison.arms import family
from torchdrop.training.batches import TokenBatches
from torchdrop.training.flow import evaluation_period
from torchdrop.training.reporter import Reporter
from torchdrop.training.setup import set_up
from torchdrop.training.unlabelled import uses_unlabelled

# From each group, the first method that fits the model is suggested.
_SUGGESTED = (
    ("unidrop", "dropblock", "dropout:p=0.1"),
    ("droppath",),
    ("moredrop", "dropblock+moredrop", "moredrop:p=0.1"),
    ("moredropl",),
    ("rdrop", "dropblock+rdrop", "rdrop:p=0.1"),
)
_FOR_UNLABELLED = ("unidrop:structure=0+consistency", "dropblock+consistency", "consistency:p=0.1")
_TIMED_BATCHES = 3
# Writing a translation takes about this many times as long as reading one, for each beam.
_SEARCH_COST = 4
_SECONDS_TO_SET_UP = 2


class Preflight:
    """The model and data of a comparison, on which methods are tried without training."""

    def __init__(self, settings: Settings, corpus: Corpus, reporter: Reporter) -> None:
        load_plugins(settings.plugin)
        self.training = set_up(replace(settings, method="default"), corpus, reporter)
        self.model = self.training.task_model.model
        self._timings: dict[str, tuple[float, float, float] | None] = {}

    @property
    def model_bytes(self) -> int:
        return sum(p.numel() * p.element_size() for p in self.model.parameters())

    def suggest(self) -> list[str]:
        """Return a few methods that apply to the model without an error or a warning."""
        groups = [*_SUGGESTED, _FOR_UNLABELLED] if self.training.unlabelled else _SUGGESTED
        firsts = (next(filter(self._fits, group), None) for group in groups)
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
        _, batch = next(self._batches(with_unlabelled=False))
        self.model.cpu().train()
        before = torch.get_rng_state(), np.random.get_state(legacy=False)["state"]["pos"]
        with torch.no_grad():
            self.model(**batch)
        numpy_drew = before[1] != np.random.get_state(legacy=False)["state"]["pos"]
        return numpy_drew or not torch.equal(before[0], torch.get_rng_state())

    def seconds(self, arm: str) -> float:
        """Estimate how long one run takes."""
        if (timing := self._timing(arm)) is None:
            return _SECONDS_TO_SET_UP
        per_batch, per_update, per_row = timing
        training, settings = self.training, self.training.settings
        sizes = {name: len(split.rows) for name, split in training.splits.items()}
        during = sizes["eval"] * np.ceil(training.steps / evaluation_period(training))
        final = sum(sizes.values()) - sizes["train"]
        if training.task_model.generates:
            during, final = during * _SEARCH_COST, final * _SEARCH_COST * (settings.beams or 1)
        for_probe = 0 if training.probe is None else sizes["train"] + sizes["eval"]
        steps = training.steps * (settings.accumulate * per_batch + per_update)
        return _SECONDS_TO_SET_UP + steps + per_row * (for_probe + during + final)

    def seconds_to_score_a_row(self) -> float:
        """Estimate the time of one row's forward pass. It is infinite if it cannot be measured."""
        timing = self._timing("default")
        return np.inf if timing is None else timing[-1]

    def _timing(self, arm: str) -> tuple[float, float, float] | None:
        """Return what ``_time`` measures. The settings of a sweep share one measurement."""
        name, _ = family(arm)
        if name not in self._timings:
            try:
                self._timings[name] = self._time(arm)
            except RuntimeError:  # such as too little memory. Its runs will say so
                self._timings[name] = None
        return self._timings[name]

    def _time(self, arm: str) -> tuple[float, float, float]:
        """Measure the seconds for a batch's passes, for an update, and for scoring a row."""
        device, precision = self.training.device, self.training.settings.precision
        dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision)
        autocast = torch.autocast(device, dtype, enabled=dtype is not None)
        model = self.model.to(device).train()
        optimizer = torch.optim.AdamW(model.parameters(), lr=0, fused=True)
        times: list[list[float]] = []
        with _torchdrop_warnings("ignore"), td.apply(model, arm, loss_fn=self.training.loss_fn):
            for loading, batch in self._batches(uses_unlabelled(arm)):
                batch, marks = {k: v.to(device) for k, v in batch.items()}, [_now(device)]
                with autocast:
                    loss = model.train()(**batch).loss
                loss.backward()
                marks.append(_now(device))
                optimizer.step()
                optimizer.zero_grad()
                marks.append(_now(device))
                with autocast, torch.no_grad():
                    model.eval()(**batch)
                passes, update, scoring = np.diff([*marks, _now(device)])
                times.append([loading + passes, update, (loading + scoring) / len(batch["labels"])])
        # The first batch also pays for what is set up once.
        return tuple(np.median(times[1:] or times, axis=0).tolist())

    def _batches(self, with_unlabelled: bool) -> Iterator[tuple[float, dict[str, Any]]]:
        """Yield the run's first few batches, each with the time that it took to make."""
        training, size = self.training, self.training.batch_size
        order: Any = list(training.sampler)
        if not isinstance(training.sampler, TokenBatches):
            order = [order[start : start + size] for start in range(0, len(order), size)]
        rows, collate = training.training_rows(with_unlabelled)
        for indices in order[:_TIMED_BATCHES]:
            started = time.perf_counter()
            batch = collate([rows[i] for i in indices])
            yield time.perf_counter() - started, batch

    def _fits(self, spec: str) -> bool:
        try:
            with _torchdrop_warnings("error"):
                td.apply(self.model, spec, loss_fn=self.training.loss_fn).remove()
        except (TorchdropError, td.TorchdropWarning):
            return False
        return True


@contextmanager
def _torchdrop_warnings(action: Any) -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter(action, td.TorchdropWarning)
        yield


def _now(device: str) -> float:
    if device != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter()
