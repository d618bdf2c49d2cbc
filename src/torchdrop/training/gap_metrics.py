"""Compares the dense model with its sub-models, without changing weights or random streams."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

import torchdrop as td
from torchdrop.errors import NothingDropsError
from torchdrop.scoring.calibration import calibration, per_row_metrics
from torchdrop.tasks.model import EncodedSplit, TaskModel

_ROWS = 64
_SAMPLES = 4


class GapMetrics:
    """Takes measurements on a few rows of a split, with the same rows and masks each time."""

    def __init__(
        self, task_model: TaskModel, split: EncodedSplit, batch_size: int, rows: int = _ROWS
    ) -> None:
        self._task_model, self._rows, self._batch_size = task_model, split.rows, batch_size
        self._chosen = np.random.default_rng(0).permutation(len(split.rows))[:rows].tolist()
        if split.lengths is not None:
            self._chosen.sort(key=split.lengths.__getitem__)

    def losses(self) -> dict[str, float]:
        """Return the dense and the sub-model loss, whichever of them the method trains on.

        Under ``none``, the sub-model has the model's own noise.
        """
        model, dense, sub = self._task_model.model, 0.0, 0.0
        handle = td.handle_of(model)
        with self._eval_with_fixed_rng():
            for batch in self._batches():
                share = len(batch["labels"]) / len(self._chosen)
                with handle.dense():
                    dense += share * float(model(**batch).loss)
                with handle.noisy():
                    sub += share * float(model(**batch).loss)
        return {"probe_dense_loss": dense, "probe_sub_loss": sub, "probe_gap": sub - dense}

    def shift(self) -> float | None:
        """Return the root mean square of ``td.shift``.

        Squaring one estimate would add its sampling noise. The product of two does not.
        """
        model, total, count = self._task_model.model, 0.0, 0
        with self._eval_with_fixed_rng():
            for batch in self._batches():
                try:
                    first, second = (td.shift(model, batch, _SAMPLES) for _ in range(2))
                except NothingDropsError:
                    return 0.0
                products = first * second
                if self._task_model.labels_tokens:
                    products = products[batch["labels"] != -100]
                total, count = total + float(products.sum()), count + products.numel()
        return math.sqrt(max(total, 0.0) / count) if math.isfinite(total) else None

    def calibration(self) -> dict[str, float | None]:
        """Return the log loss and calibration error of each label, given the labels before it."""
        model = self._task_model.model
        with self._eval_with_fixed_rng():
            judged = [per_row_metrics(model(**b).logits, b["labels"]) for b in self._batches()]
        return calibration(torch.cat(judged))

    def calibrated_strength(self) -> float:
        """Run ``td.calibrate`` on these rows, which sets the handle's strength, and return it."""
        with self._eval_with_fixed_rng():
            return td.calibrate(self._task_model.model, list(self._batches()))

    def _batches(self) -> Iterator[dict[str, Any]]:
        for start in range(0, len(self._chosen), self._batch_size):
            rows = [self._rows[i] for i in self._chosen[start : start + self._batch_size]]
            batch = self._task_model.collate(rows)
            yield {name: value.to(self._task_model.model.device) for name, value in batch.items()}

    @contextmanager
    def _eval_with_fixed_rng(self) -> Iterator[None]:
        model = self._task_model.model
        device, was_training = model.device, model.training
        devices = [] if device.type == "cpu" else [device]
        with torch.random.fork_rng(devices, device_type=device.type), torch.no_grad():
            torch.default_generator.manual_seed(0)
            for device in devices:
                torch.get_device_module(device).manual_seed(0)
            model.eval()
            try:
                yield
            finally:
                model.train(was_training)
