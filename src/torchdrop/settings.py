"""Everything that decides a run. Where it is written is no part of that."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from torchdrop.errors import TorchdropError, suggest

TaskName = Literal["classification", "multilabel", "regression", "translation"]
Precision = Literal["auto", "fp32", "bf16", "fp16"]
ClassWeight = Literal["balanced"]
Keep = Literal["best", "last"]
Optimizer = Literal["adamw", "adam", "sgd"]
Schedule = Literal["linear", "cosine", "inverse-sqrt", "constant"]
BleuTokenize = Literal["13a", "intl", "zh", "char", "none"]
AUGMENTATIONS = ("none", "crop", "resized-crop", "flip", "randaugment")

_POSITIVE = (
    *("epochs", "max_steps", "lr", "batch_size", "accumulate", "max_length", "limit"),
    *("batch_tokens", "beams", "vocab_size", "image_size", "eval_every"),
)
_ONLY_FOR = {
    "translation": ("prefix", "beams", "vocab_size", "bleu_tokenize"),
    "image": ("augment", "image_size"),
    "text": ("max_length", "batch_tokens"),
    "classification multilabel": ("class_weight",),
    "classification translation": ("label_smoothing",),
}


@dataclass(frozen=True)
class Settings:
    """Each field is a flag of ``torchdrop train``. None leaves the choice to the run."""

    model: str
    train: Path
    method: str
    eval: Path | tuple[Path, ...] | None = None
    test: Path | None = None
    text: tuple[str, ...] = ()
    label: str | tuple[str, ...] | None = None
    task: TaskName | None = None
    metric: str | None = None
    epochs: float | None = None
    max_steps: int | None = None
    lr: float | None = None
    batch_size: int | None = None
    accumulate: int = 1
    max_length: int | None = None
    limit: int | None = None
    seed: int = 0
    precision: Precision = "auto"
    class_weight: ClassWeight | None = None
    keep: Keep = "last"
    optimizer: Optimizer | None = None
    schedule: Schedule | None = None
    warmup: float | None = None
    weight_decay: float | None = None
    label_smoothing: float | None = None
    batch_tokens: int | None = None
    source: str | None = None
    target: str | None = None
    prefix: str | None = None
    beams: int | None = None
    vocab_size: int | None = None
    bleu_tokenize: BleuTokenize | None = None
    augment: tuple[str, ...] = ()
    image_size: int | None = None
    workers: int = 0
    trust_remote_code: bool = False
    eval_every: int | None = None
    split_seed: int | None = None
    fold: str | None = None
    plugin: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name in _POSITIVE:
            value = getattr(self, name)
            if value is not None and not 0 < value < math.inf:
                raise TorchdropError(f"{flag(name)} must be a number above 0, not {value}.")
        for name in "warmup", "weight_decay", "workers":
            if not 0 <= (value := getattr(self, name) or 0) < math.inf:
                raise TorchdropError(f"{flag(name)} must be 0 or more, not {value}.")
        if not 0 <= (self.label_smoothing or 0) < 1:
            raise TorchdropError(
                f"--label-smoothing must be from 0 to below 1, not {self.label_smoothing}."
            )
        for name in "seed", "split_seed":
            if not 0 <= (value := getattr(self, name) or 0) < 2**32:
                raise TorchdropError(f"{flag(name)} must be from 0 to {2**32 - 1}, not {value}.")
        if self.held_fold and self.eval:
            raise TorchdropError(
                "Folds are held out of --train, in place of --eval. Leave --eval out, or pass that "
                "file as --test."
            )
        if len(self.text) > 2:
            raise TorchdropError("--text can be given once, or twice for pairs.")
        if self.batch_size and self.batch_tokens:
            raise TorchdropError("Pass --batch-size or --batch-tokens, not both.")
        self._check_augment()
        self._check_languages()

    def _check_augment(self) -> None:
        for name in self.augment:
            if name not in AUGMENTATIONS:
                raise TorchdropError(
                    f"There is no augmentation {name!r}.{suggest(name, AUGMENTATIONS)} "
                    f"The choices are: {', '.join(AUGMENTATIONS)}."
                )
        if "none" in self.augment and len(set(self.augment)) > 1:
            raise TorchdropError("--augment none cannot go with other augmentations.")

    def _check_languages(self) -> None:
        if self.source is None and self.target is None and self.task != "translation":
            return
        if not self.source or not self.target:
            raise TorchdropError(
                "Translation needs both --source and --target: two file endings, or two columns."
            )
        if self.source == self.target:
            raise TorchdropError(f"--source and --target are both {self.source!r}.")
        if self.text or self.label or self.task not in (None, "translation"):
            raise TorchdropError(
                "--source and --target mean translation: leave out --text, --label and --task."
            )

    def check_fits(self, task: str, modality: str) -> None:
        """Refuse a flag that would do nothing on this data."""
        for kinds, names in _ONLY_FOR.items():
            given = [name for name in names if getattr(self, name)]
            if given and not {task, modality} & set(kinds.split()):
                raise TorchdropError(
                    f"{flag(given[0])} is for {kinds.replace(' ', ' or ')} tasks, and this one is "
                    f"{modality} {task}. Leave it out."
                )

    @property
    def data_seed(self) -> int:
        """The seed that chooses rows: ``split_seed``, or else ``seed``."""
        return self.seed if self.split_seed is None else self.split_seed

    @property
    def evals(self) -> tuple[Path, ...]:
        """The first is scored during training too, and decides ``keep``."""
        return (self.eval,) if isinstance(self.eval, Path) else self.eval or ()

    @property
    def held_fold(self) -> tuple[int, int] | None:
        if self.fold is None:
            return None
        found = re.fullmatch(r"(\d+)/(\d+)", self.fold)
        if not found or not 1 <= int(found[1]) <= int(found[2]) > 1:
            raise TorchdropError(
                f"--fold is a part and a number of parts, such as 2/5, not {self.fold!r}."
            )
        return int(found[1]), int(found[2])

    def to_json(self) -> dict[str, Any]:
        return {name: _plain(value) for name, value in vars(self).items()}


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, Path) else value


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")
