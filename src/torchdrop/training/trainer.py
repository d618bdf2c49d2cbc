"""transformers' Trainer, changed only where it would make a run unfair, wrong or unsafe."""

from __future__ import annotations

import shutil
import time
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_model, save_model
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import DefaultFlowCallback, Trainer
from transformers.trainer_callback import PrinterCallback

from torchdrop import private_names
from torchdrop.errors import DivergedError, TorchdropError
from torchdrop.scoring.metrics import Metric
from torchdrop.tasks.model import TaskModel
from torchdrop.training.batches import RowsWithUnlabelled, SeededRows, SeededSampler, TokenBatches
from torchdrop.training.checkpoint import WEIGHTS, saved_in, step_of, write_checksums
from torchdrop.training.flow import Flow
from torchdrop.training.folder import commit
from torchdrop.training.gap_metrics import GapMetrics
from torchdrop.training.history import best_step


class RunTrainer(Trainer):
    """The Trainer of a run. It keeps the last checkpoint, and the best by ``keep_best_by``."""

    model: torch.nn.Module

    def __init__(
        self,
        *,
        task_model: TaskModel,
        flow: Flow,
        probe: GapMetrics | None,
        sampler: SeededSampler | TokenBatches,
        keep_best_by: Metric | None,
        **kwargs: Any,
    ) -> None:
        private_names.TRAINER_METHODS.require(Trainer)
        super().__init__(**kwargs)
        private_names.TRAINER_ATTRIBUTES.require(self)
        self.remove_callback(PrinterCallback)
        self.remove_callback(DefaultFlowCallback)
        # The flow comes first, so that other callbacks see what it decides.
        self.callback_handler.callbacks.insert(0, flow)
        self._task_model, self._probe, self._is_final = task_model, probe, False
        self._sampler, self._keep_best_by = sampler, keep_best_by
        self._checkpoints = Path(str(self.args.output_dir))
        self._first_bad_step = torch.zeros((), dtype=torch.long, device=self.args.device)
        self._clock = time.monotonic()
        # Where one thread does all the work, its own time is not inflated by other programs.
        alone = self.args.use_cpu and torch.get_num_threads() == self.args.world_size == 1
        self._step_clock = time.process_time if alone else time.monotonic
        self._in_steps = self._steps_began = 0.0
        # Makes the Trainer count each update's labels. `compute_loss` does the scaling.
        self.model_accepts_loss_kwargs, self._loss_shifts_labels = True, False

    def last_checkpoint(self) -> Path | None:
        return next(reversed(saved_in(self._checkpoints)), None)

    def load_weights(self, step: int) -> None:
        load_model(self.model, self.require_checkpoint(step) / WEIGHTS)

    def require_checkpoint(self, step: int) -> Path:
        if not (folder := self._checkpoints / f"checkpoint-{step}").is_dir():
            raise TorchdropError(
                f"{folder}, which held the best weights so far, is gone. Put it back, or delete "
                f"{self._checkpoints} to start again."
            )
        return folder

    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        return self._sampler

    def get_train_dataloader(self) -> DataLoader[Any]:
        if not isinstance(self._sampler, TokenBatches):
            return super().get_train_dataloader()
        rows: Any = self.train_dataset
        return DataLoader(
            rows,
            batch_sampler=self._sampler,
            collate_fn=self.data_collator,
            num_workers=self.args.dataloader_num_workers,
            pin_memory=self.args.dataloader_pin_memory,
        )

    def _run_epoch(self, model: Any, epoch: int, *args: Any, **kwargs: Any) -> None:
        # Whether the Trainer's own call gets through depends on how the loader was wrapped.
        self._sampler.set_epoch(epoch)
        if isinstance(self.train_dataset, SeededRows | RowsWithUnlabelled):
            self.train_dataset.set_epoch(epoch)
        self._steps_began = self._step_clock()
        super()._run_epoch(model, epoch, *args, **kwargs)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        if self.control.should_log and not self.args.use_cpu:
            torch.accelerator.synchronize()
        self._in_steps += self._step_clock() - self._steps_began
        super()._maybe_log_save_evaluate(*args, **kwargs)
        self._steps_began = self._step_clock()

    def final_prediction(self, rows: Any) -> Any:
        """Predict in full precision and with beam search, as the saved model will."""
        self.accelerator.unwrap_model(self.model, keep_fp32_wrapper=False)
        self.accelerator.native_amp, self.compute_metrics, self._is_final = False, None, True
        return self.predict(rows)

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
        # Elsewhere, looking would stall the device or the other processes: wait for a log.
        if loss.device.type == "cpu" and self.args.world_size == 1:
            self._stop_if_diverged()
        return loss

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        loss, logits, labels = super().prediction_step(model, inputs, *args, **kwargs)
        if isinstance(logits, Tensor) and not logits.isfinite().all():
            raise DivergedError("The model's outputs turned", self.state.global_step)
        if self._task_model.generates:
            logits = self._task_model.generate(self._prepare_inputs(inputs), self._is_final)
        return loss, logits, labels

    def _stop_if_diverged(self) -> None:
        steps = self.accelerator.gather(self._first_bad_step.reshape(1)).tolist()
        if any(steps):
            raise DivergedError("The loss turned", min(filter(None, steps)))

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        self._stop_if_diverged()
        if "eval_loss" in logs and self._probe is not None:
            logs |= self._probe.losses()
        # Counted on from the last entry, which may come from before a resume.
        before, now = (self.state.log_history or [{}])[-1], time.monotonic()
        logs["seconds"] = round(before.get("seconds", 0) + now - self._clock, 3)
        logs["train_seconds"] = round(before.get("train_seconds", 0) + self._in_steps, 4)
        self._clock, self._in_steps = now, 0.0
        super().log(logs, start_time)

    def _get_output_dir(self, trial: Any) -> str:
        return str(self._checkpoints / "partial")

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        if not self.args.should_save:  # newer Trainers call this in every process
            return
        # save_pretrained renames some models' weights, and resuming would skip those in silence.
        folder = Path(str(output_dir))
        folder.mkdir(parents=True, exist_ok=True)
        save_model(self.model, str(folder / WEIGHTS))

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        super()._save_checkpoint(model, trial)
        self.accelerator.wait_for_everyone()
        if self.args.should_save:
            self._commit_checkpoint(Path(self._get_output_dir(trial)), self.state.global_step)
        self.accelerator.wait_for_everyone()

    def _commit_checkpoint(self, partial: Path, step: int) -> None:
        write_checksums(partial / f"checkpoint-{step}")
        commit(partial / f"checkpoint-{step}", self._checkpoints / f"checkpoint-{step}")
        best = self._keep_best_by and best_step(self.state.log_history, self._keep_best_by)
        for folder in saved_in(self._checkpoints):
            if step_of(folder) not in (step, best):
                shutil.rmtree(folder)
        for leftover in partial.iterdir():
            shutil.rmtree(leftover)
