"""The callback for Lightning."""

from __future__ import annotations

import math
from contextlib import ExitStack
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from torchdrop.applying import handle_of
from torchdrop.callbacks.shared import load_own_state, named_metrics, states_of_all_ranks
from torchdrop.engine.handle import Handle
from torchdrop.engine.patching.masks import draw_seed
from torchdrop.engine.patching.randomness import seeded, world_size
from torchdrop.errors import TorchdropError

# Lightning comes under two names, and each accepts only its own class of callback.
_PACKAGES = [
    name for name in ("lightning.pytorch", "pytorch_lightning") if find_spec(name.split(".")[0])
]
if not _PACKAGES:
    raise TorchdropError("LightningCallback needs Lightning. Run: pip install lightning")
_BASES: Any = [import_module(name).Callback for name in _PACKAGES]


class LightningCallback(*_BASES):  # type: ignore[misc]
    """Advances schedules, logs ``torchdrop/<metric>``, and saves the handle in checkpoints.

    >>> Trainer(callbacks=[LightningCallback()]).fit(module, loader)

    The handle is that of the LightningModule, or of the one model inside it that has one. Each
    batch runs under its own seed, since Lightning does not save torch's generators. A resumed run
    then draws the masks that an unbroken one would.
    """

    def __init__(self) -> None:
        self._handle: Handle | None = None
        self._saved: list[dict[str, Any]] = []
        self._seed: int | None = None
        self._in_batch = ExitStack()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._handle = handle_of(pl_module)
        if self._saved:
            load_own_state(self._handle, self._saved)
            self._saved = []
        if self._seed is None:
            self._seed = trainer.strategy.broadcast(draw_seed())

    def on_train_batch_start(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        total = trainer.estimated_stepping_batches
        if self._handle is not None and 0 < total < math.inf:
            self._handle.progress = min(trainer.global_step / total, 1.0)
        self._in_batch.close()
        if self._seed is not None:
            self._seed += world_size()  # each rank adds its own number
            self._in_batch.enter_context(seeded(pl_module, self._seed))

    def on_exception(self, *_: Any) -> None:
        self._in_batch.close()

    def on_train_epoch_end(self, *_: Any) -> None:
        self._in_batch.close()  # a batch that a module skips has no end

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        self._in_batch.close()
        # Reading the metrics waits for the device, so only when they will be logged.
        if self._handle is not None and (
            trainer._logger_connector.should_update_logs or trainer.is_last_batch
        ):
            pl_module.log_dict(named_metrics(self._handle), on_step=True, on_epoch=False)

    def state_dict(self) -> dict[str, Any]:
        handles = self._saved if self._handle is None else states_of_all_ranks(self._handle)
        return {"handles": handles, "seed": self._seed}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._saved, self._seed = state_dict["handles"], state_dict.get("seed")
