"""transformers' loggers, such as TensorBoard, which ``--report-to`` names."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torchdrop.errors import TorchdropError, suggest
from torchdrop.training import distributed
from torchdrop.training.optimizers import max_grad_norm
from torchdrop.training.setup import Setup

_PACKAGES = {"azure_ml": "azureml-sdk", "flyte": "flytekit"}


def make_loggers(names: Sequence[str], out: Path) -> list[Any]:
    """Return transformers' callback for each name. TensorBoard writes to ``out/tensorboard``.

    Raises:
        TorchdropError: If there is no such logger, or its package is not installed.
    """
    if not names:
        return []
    from transformers.integrations import integration_utils

    known, loggers = integration_utils.INTEGRATION_TO_CALLBACK, []
    for name in dict.fromkeys(names):
        if name == "none":
            continue
        if name not in known:
            raise TorchdropError(
                f"--report-to cannot be {name!r}.{suggest(name, known)} "
                f"The choices are: {', '.join(sorted(known))}."
            )
        try:
            logger = known[name]()
        except (ImportError, RuntimeError, ValueError) as error:
            raise TorchdropError(
                f"--report-to {name} cannot start. If its package is missing, run: "
                f"pip install {_PACKAGES.get(name, name)}. The cause: {error}"
            ) from None
        if isinstance(logger, integration_utils.TensorBoardCallback):
            # By default it writes among the checkpoints, which are deleted at the end.
            logger.logging_dir = logger.logging_dir or str(out / "tensorboard")
        loggers.append(logger)
    return loggers


class Loggers:
    """Sends a run's events to the callbacks of ``make_loggers``, as a Trainer would."""

    def __init__(self, callbacks: Sequence[Any], setup: Setup, checkpoints: Path) -> None:
        self._callbacks, self._setup = callbacks if distributed.is_writer() else (), setup
        if self._callbacks:
            from transformers import TrainerControl, TrainerState

            epochs = math.ceil(setup.epochs_after(setup.steps))
            self._state = TrainerState(max_steps=setup.steps, num_train_epochs=epochs)
            self._arguments, self._control = _arguments(setup, checkpoints), TrainerControl()

    def send(self, event: str, step: int, **details: Any) -> None:
        """Call the method named ``event`` of each callback."""
        for callback in self._callbacks:
            self._state.global_step, self._state.epoch = step, self._setup.epochs_after(step)
            about = {"model": self._setup.task_model.model, "processing_class": None, **details}
            getattr(callback, event)(self._arguments, self._state, self._control, **about)


def _arguments(setup: Setup, checkpoints: Path) -> Any:
    """Return the run's settings in the form that the callbacks record."""
    from transformers import TrainingArguments

    class Arguments(TrainingArguments):
        # Left to find these out, the base class would replace Accelerate's global state.
        device, n_gpu = setup.task_model.model.device, int(setup.device != "cpu")
        distributed_state = None

    settings = setup.settings
    schedules = {"inverse-sqrt": "inverse_sqrt", "constant": "constant_with_warmup"}
    return Arguments(
        output_dir=str(checkpoints),
        run_name=f"{settings.method}, seed {settings.seed}",
        max_steps=setup.steps,
        learning_rate=settings.lr or 0.0,
        weight_decay=settings.weight_decay or 0.0,
        optim="sgd" if settings.optimizer == "sgd" else "adamw_torch_fused",
        adam_beta2=setup.task_model.defaults.beta2,
        lr_scheduler_type=schedules.get(str(settings.schedule), str(settings.schedule)),
        warmup_steps=settings.warmup or 0,
        max_grad_norm=0.0 if math.isinf(max_grad_norm(settings)) else max_grad_norm(settings),
        per_device_train_batch_size=setup.batch_size,
        per_device_eval_batch_size=setup.eval_batch_size,
        gradient_accumulation_steps=settings.accumulate,
        seed=settings.seed,
        use_cpu=setup.device == "cpu",
        bf16=settings.precision == "bf16",
        fp16=settings.precision == "fp16",
    )
