"""Measures the dense model against its sub-models, whatever the method, and disturbs nothing."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

import torchdrop as td
from torchdrop.tasks.calibration import judge_rows
from torchdrop.tasks.task import Encoded, Task

_ROWS = 64
_SAMPLES = 4


class Probe:
    """Works on the same few rows of a split, with the same masks, each time that it is asked."""

    def __init__(self, task: Task, split: Encoded, batch_size: int, rows: int = _ROWS) -> None:
        self._task, self._rows, self._batch_size = task, split.rows, batch_size
        self._chosen = np.random.default_rng(0).permutation(len(split.rows))[:rows].tolist()
        if split.lengths is not None:
            self._chosen.sort(key=split.lengths.__getitem__)

    def losses(self) -> dict[str, float]:
        """Both are measured, whichever the method trains on: ``none`` has the model's own noise."""
        model, dense, sub = self._task.model, 0.0, 0.0
        handle = td.handle_of(model)
        with self._unseen():
            for batch in self._batches():
                share = len(batch["labels"]) / len(self._chosen)
                with handle.dense():
                    dense += share * float(model(**batch).loss)
                with handle.noisy():
                    sub += share * float(model(**batch).loss)
        return {"probe_dense_loss": dense, "probe_sub_loss": sub, "probe_gap": sub - dense}

    def shift(self) -> float | None:
        """The root mean square of ``td.shift``.

        Squaring one estimate would add its sampling noise. The product of two does not.
        """
        total, count = 0.0, 0
        with self._unseen():
            for batch in self._batches():
                try:
                    first, second = (td.shift(self._task.model, batch, _SAMPLES) for _ in range(2))
                except td.TorchdropError as error:
                    if "Nothing drops" not in str(error):
                        raise
                    return 0.0
                products = first * second
                if self._task.generates:
                    products = products[batch["labels"] != -100]
                total, count = total + float(products.sum()), count + products.numel()
        return math.sqrt(max(total, 0.0) / count) if math.isfinite(total) else None

    def judged(self) -> Tensor:
        """``judge_rows`` for each token of the references, given the tokens before it."""
        with self._unseen():
            model = self._task.model
            return torch.cat([judge_rows(model(**b).logits, b["labels"]) for b in self._batches()])

    def _batches(self) -> Iterator[dict[str, Any]]:
        for start in range(0, len(self._chosen), self._batch_size):
            rows = [self._rows[i] for i in self._chosen[start : start + self._batch_size]]
            yield {k: v.to(self._task.model.device) for k, v in self._task.collate(rows).items()}

    @contextmanager
    def _unseen(self) -> Iterator[None]:
        model = self._task.model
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
