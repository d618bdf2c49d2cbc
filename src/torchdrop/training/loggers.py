"""The Trainer's loggers, such as TensorBoard, which ``--report-to`` names."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers.integrations import integration_utils

from torchdrop.errors import TorchdropError, suggest

_PACKAGES = {"azure_ml": "azureml-sdk", "flyte": "flytekit"}


def make_loggers(names: Sequence[str], out: Path) -> list[Any]:
    """Return the Trainer's callback for each name. TensorBoard writes to ``out/tensorboard``.

    Raises:
        TorchdropError: If there is no such logger, or its package is not installed.
    """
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
