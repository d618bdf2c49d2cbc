"""A run's model, loaded. Every command and estimator predicts through it."""

from __future__ import annotations

import copy
import threading
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from torchdrop.data.table import Table, some_rows
from torchdrop.errors import TorchdropError
from torchdrop.inference.run import FinishedRun
from torchdrop.tasks.base import InputsByRow, Task
from torchdrop.training.reporter import Reporter
from torchdrop.training.row_files import NOVELTY, read_novelty

if TYPE_CHECKING:
    from torchdrop.scoring.novelty import Novelty
    from torchdrop.tasks.predictor import Predictor, RowPrediction

BATCH_SIZE = 32
# transformers changes settings of the whole process while it loads a model.
LOADING = threading.RLock()


class LoadedModel:
    """A model on the best device. Several threads may call it, and take turns.

    Args:
        overrides: Settings that replace the run's, such as ``beams``.
        trust: Whether the model may run code from its folder.
    """

    def __init__(
        self, run: FinishedRun, overrides: Mapping[str, Any] | None = None, trust: bool = False
    ) -> None:
        self.run, self.lock = run, threading.RLock()
        self.novelty_file = run.read(NOVELTY)
        folder, settings = (run.path / "model").absolute(), run.settings | dict(overrides or {})
        with LOADING:
            from torchdrop.training.hardware import choose_device

            self.predictor = run.task.load_predictor(str(folder), settings, trust)
            self.predictor.model.to(choose_device())

    def predict(
        self, inputs: Sequence[tuple[Any, ...]], reporter: Reporter | None = None, **options: Any
    ) -> list[RowPrediction]:
        """Return the answer to each row, in order. It takes the options of ``stream``."""
        found = dict(self.stream(dict(enumerate(inputs)), reporter, **options))
        return [found[row] for row in range(len(inputs))]

    def stream(
        self,
        inputs: InputsByRow,
        reporter: Reporter | None = None,
        *,
        batch_size: int = BATCH_SIZE,
        samples: int | None = None,
        novelty: bool = False,
    ) -> Iterator[tuple[int, RowPrediction]]:
        """Yield each row's key and its answer, a batch at a time, in any order."""
        order, reporter = list(inputs), reporter or Reporter()
        if self.run.task.modality == "text":  # texts of about one length need little padding
            order.sort(key=lambda row: sum(map(len, inputs[row])))
        reporter.progress(0, len(starts := range(0, len(order), batch_size)))
        for done, start in enumerate(starts, 1):
            batch = [inputs[row] for row in order[start : start + batch_size]]
            with self.lock:
                found = self.predictor.predict(batch, samples)
                found = self._with_novelty(batch, found) if novelty else found
            yield from zip(order[start : start + batch_size], found, strict=True)
            reporter.progress(done, len(starts))

    def _with_novelty(
        self, batch: Sequence[tuple[Any, ...]], found: list[RowPrediction]
    ) -> list[RowPrediction]:
        import numpy as np

        novelty, frozen = self._novelty
        seen = frozen.predict(batch, None) if frozen else found
        shares = novelty.of(np.stack([row.vector for row in seen])).tolist()
        return [row._replace(novelty=share) for row, share in zip(found, shares, strict=True)]

    @cached_property
    def _novelty(self) -> tuple[Novelty, Predictor | None]:
        """The measure, and the model as it was before fine-tuning, unless it is this one."""
        novelty, weights = read_novelty(self.novelty_file or check_novelty(self.run))
        if not weights:
            return novelty, None
        frozen = copy.deepcopy(self.predictor)
        undo_fine_tuning(frozen.model, weights)
        return novelty, frozen


def undo_fine_tuning(model: Any, weights: Mapping[str, Any]) -> None:
    """Give a model the frozen encoder's weights, as ``read_novelty`` returns them."""
    import torch

    tensors = {name: torch.from_numpy(values) for name, values in weights.items()}
    if model.load_state_dict(tensors, strict=False).unexpected_keys:
        raise TorchdropError(f"The run's {NOVELTY} is of another model. Restore it, or fit again.")


def check_novelty(run: FinishedRun) -> bytes:
    """Return the run's ``novelty.npz``, or say why it has none."""
    if content := run.read(NOVELTY):
        return content
    if NOVELTY in run.result["files"]:
        raise TorchdropError(f"Novelty needs the run's {NOVELTY}. Copy it beside result.json.")
    raise TorchdropError(
        "This model cannot measure novelty. That needs a finished fit from a pretrained encoder, "
        "with a frozen step, by this release or a later one. Fit again, with --overwrite."
    )


def usable_inputs(
    task: Task, table: Table, positions: Sequence[int], reporter: Reporter
) -> InputsByRow:
    """Return the rows that can be answered, and note the others."""
    notes = list(table.notes)
    cells = zip(*(table.columns[i].cells for i in positions), strict=True)
    inputs = {row: tuple(c or "" for c in some) for row, some in enumerate(cells) if any(some)}
    if not inputs:
        raise TorchdropError(f"The input column of {table.path} is empty in every row.")
    if empty := [number for row, number in enumerate(table.numbers) if row not in inputs]:
        notes.append(
            f"{table.path}: {len(empty):,} row(s) have an empty input, and get no prediction "
            f"({some_rows(empty)})."
        )
    inputs = task.arrange_inputs(table, inputs, notes)
    for note in notes:
        reporter.note(note)
    return inputs
