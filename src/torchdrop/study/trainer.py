"""transformers' Trainer, changed only where it would make a run unfair, wrong or unsafe."""

from __future__ import annotations

import shutil
import time
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_model, save_model
from torch import Tensor
from torch.utils.data import Sampler
from transformers import Trainer
from transformers.trainer_callback import PrinterCallback

from torchdrop.errors import TorchdropError
from torchdrop.study.flow import Flow
from torchdrop.study.folder import commit
from torchdrop.study.history import best_step

_WEIGHTS = "model.safetensors"


class DivergedError(TorchdropError):
    def __init__(self, what: str, step: int) -> None:
        super().__init__(
            f"{what} NaN or infinite at step {step}, so the run was stopped. "
            "Try a lower --lr, lower rates, or --precision fp32."
        )


class RunTrainer(Trainer):
    """``keep_best_by`` names the eval metric whose best checkpoint must survive."""

    model: torch.nn.Module

    def __init__(
        self, *, flow: Flow, sampler: Sampler[int], keep_best_by: str | None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.remove_callback(PrinterCallback)
        # In the default flow's place, at the front, so that other callbacks see what it decides.
        self.callback_handler.callbacks[0] = flow
        self._sampler, self._keep_best_by = sampler, keep_best_by
        self._checkpoints = Path(str(self.args.output_dir))
        self._first_bad_step = torch.zeros((), dtype=torch.long, device=self.args.device)
        self._clock = time.monotonic()
        # Makes the Trainer count each update's labels. `compute_loss` does the scaling.
        self.model_accepts_loss_kwargs = True

    def last_checkpoint(self) -> Path | None:
        saved = self._checkpoints.glob("checkpoint-*")
        return max(saved, key=_step_of, default=None)

    def load_weights(self, step: int) -> None:
        load_model(self.model, self._checkpoints / f"checkpoint-{step}" / _WEIGHTS)

    def _get_train_sampler(self, train_dataset: Any = None) -> Sampler[int]:
        return self._sampler

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        # Some models honour num_items_in_batch, some ignore it, and timm's reject it. So none
        # sees it: each returns a mean, which is weighted here by its share of the update.
        outputs = model(**inputs)
        if return_outputs:
            return outputs.loss, {"logits": outputs.logits}
        share = inputs["labels"].ne(-100).sum() / num_items_in_batch.clamp(min=1)
        return outputs.loss * share * self.accelerator.num_processes

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        loss = super().training_step(model, inputs, num_items_in_batch)
        is_first = ~loss.isfinite() & (self._first_bad_step == 0)
        self._first_bad_step += is_first * (self.state.global_step + 1)
        if loss.device.type == "cpu":  # elsewhere looking would stall the device: wait for a log
            self._stop_if_diverged()
        return loss

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        loss, logits, labels = super().prediction_step(*args, **kwargs)
        if isinstance(logits, Tensor) and not logits.isfinite().all():
            raise DivergedError("The model's outputs turned", self.state.global_step)
        return loss, logits, labels

    def _stop_if_diverged(self) -> None:
        if step := int(self._first_bad_step):
            raise DivergedError("The loss turned", step)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        self._stop_if_diverged()
        # Counted on from the last entry, which may come from before a resume.
        before = self.state.log_history[-1]["seconds"] if self.state.log_history else 0.0
        now = time.monotonic()
        logs["seconds"], self._clock = round(before + now - self._clock, 3), now
        super().log(logs, start_time)

    def _get_output_dir(self, trial: Any) -> str:
        return str(self._checkpoints / "partial")

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        # save_pretrained renames some models' weights, and resuming would skip those in silence.
        folder = Path(str(output_dir))
        folder.mkdir(parents=True, exist_ok=True)
        save_model(self.model, str(folder / _WEIGHTS))

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        partial, step = Path(self._get_output_dir(trial)), self.state.global_step
        super()._save_checkpoint(model, trial)
        self.accelerator.wait_for_everyone()
        if not self.args.should_save:
            return
        commit(partial / f"checkpoint-{step}", self._checkpoints / f"checkpoint-{step}")
        best = self._keep_best_by and best_step(self.state.log_history, self._keep_best_by)
        for folder in list(self._checkpoints.glob("checkpoint-*")):
            if _step_of(folder) not in (step, best):
                shutil.rmtree(folder)
        for leftover in partial.iterdir():
            shutil.rmtree(leftover)


def _step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))
