"""A run's settings, as the Trainer's arguments."""

from __future__ import annotations

from pathlib import Path

import torch
from transformers import TrainingArguments

from torchdrop import private_names
from torchdrop.training.optimizers import optimizer_arguments
from torchdrop.training.setup import Setup


class RunArguments(TrainingArguments):
    """The Trainer's arguments, with a CPU device that has no index."""

    @property
    def device(self) -> torch.device:
        # Under several processes it is "cpu:0", onto which transformers 5.17 cannot resume.
        device = super().device
        return torch.device("cpu") if device.type == "cpu" else device


def training_arguments(setup: Setup, checkpoints: Path) -> RunArguments:
    """Return the arguments of a Trainer that leaves logging, evaluating and saving to ``Flow``."""
    settings = setup.settings
    args = RunArguments(
        output_dir=str(checkpoints),
        run_name=f"{settings.method}, seed {settings.seed}",
        max_steps=setup.steps,
        **optimizer_arguments(settings, setup.steps, setup.task_model.defaults.beta2),
        per_device_train_batch_size=setup.batch_size,
        per_device_eval_batch_size=setup.eval_batch_size,
        gradient_accumulation_steps=settings.accumulate,
        seed=settings.seed,
        use_cpu=setup.device == "cpu",
        bf16=settings.precision == "bf16",
        fp16=settings.precision == "fp16",
        dataloader_pin_memory=setup.device == "cuda",
        dataloader_num_workers=settings.workers,
        label_names=["labels"],
        remove_unused_columns=False,
        logging_nan_inf_filter=False,
        logging_strategy="no",
        save_strategy="no",
        disable_tqdm=True,
        report_to="none",
    )
    args.report_to = []  # inside Kubeflow, "none" still gets Kubeflow's logger
    # Left to itself, the Trainer spreads over GPUs by DataParallel, whose threads share hooks.
    one_gpu = min(args.n_gpu, 1)
    private_names.TRAINING_ARGUMENTS.require(args)
    args._n_gpu = one_gpu
    return args
