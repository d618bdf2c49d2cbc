"""The private names of transformers, Accelerate and sacreBLEU that training relies on.

If a library renames a method that we override, or an attribute that we set, Python raises no error
and training goes wrong in silence. So each group of names is checked before it is used.
"""

from __future__ import annotations

from importlib.metadata import version
from typing import NamedTuple

from torchdrop.errors import TorchdropError


class PrivateNames(NamedTuple):
    """Attributes that one class of another package, or its instances, must have."""

    package: str
    owner: str
    names: tuple[str, ...]

    def require(self, holder: object) -> None:
        """Raise a ``TorchdropError`` that names the installed version, if ``holder`` lacks one."""
        missing = [f"{self.owner}.{name}" for name in self.names if not hasattr(holder, name)]
        if missing:
            raise TorchdropError(
                f"{self.package} {version(self.package)} has no {', '.join(missing)}, which "
                f"torchdrop relies on. Upgrade torchdrop, or install an earlier {self.package}."
            )


TRAINER_METHODS = PrivateNames(
    "transformers",
    "Trainer",
    (
        "_get_output_dir",
        "_get_train_sampler",
        "_maybe_log_save_evaluate",
        "_prepare_inputs",
        "_run_epoch",
        "_save",
        "_save_checkpoint",
    ),
)
TRAINER_ATTRIBUTES = PrivateNames(
    "transformers", "Trainer", ("model_accepts_loss_kwargs", "_loss_shifts_labels")
)
TRAINING_ARGUMENTS = PrivateNames("transformers", "TrainingArguments", ("_n_gpu",))
ACCELERATE_STATE = PrivateNames("accelerate", "PartialState", ("_reset_state",))
SACREBLEU_METRIC = PrivateNames(
    "sacrebleu", "Metric", ("_compute_score_from_stats", "_extract_corpus_statistics")
)
