"""The settings of one training run. Each field also declares its command-line flag."""

# No `from __future__ import annotations`: FLAGS reads the annotations as objects.
import math
import re
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from torchdrop.errors import TorchdropError, suggest

Precision = Literal["auto", "fp32", "bf16", "fp16"]
ClassWeight = Literal["balanced"]
Keep = Literal["best", "last"]
Head = Literal["random", "probe"]
Optimizer = Literal["adamw", "adam", "sgd"]
Schedule = Literal["linear", "cosine", "inverse-sqrt", "constant"]
DecimalMark = Literal["point", "comma"]
BleuTokenize = Literal["13a", "intl", "zh", "char", "none"]
Copies = Literal["together", "anywhere"]
ReadAs = Literal["document", "pair", "cross-encoder"]
LongTexts = Literal["windows", "cut"]
SentenceFeatures = Literal["own", "pooled"]
AUGMENTATIONS = ("none", "crop", "resized-crop", "flip", "randaugment")
HOLDOUT = 0.2


@dataclass(frozen=True)
class Bounds:
    """The numbers that a flag accepts, and the words for them in an error."""

    accepts: Callable[[float], bool]
    wording: str


_POSITIVE = Bounds(lambda value: 0 < value < math.inf, "a number above 0")
_NOT_NEGATIVE = Bounds(lambda value: 0 <= value < math.inf, "0 or more")
_FRACTION = Bounds(lambda value: 0 <= value < 1, "from 0 to below 1")
_SEED = Bounds(lambda value: 0 <= value < 2**32, f"from 0 to {2**32 - 1}")


@dataclass(frozen=True)
class Flag:
    """How a field of the settings is shown and checked. Its type and default are the field's.

    A ``Literal`` type gives the flag its choices, and a tuple type lets it repeat.

    Attributes:
        help: The line in ``--help``.
        metavar: The name of the value in ``--help``. Without one, the choices are shown.
        bounds: The numbers that are accepted.
        words: The choices of a flag that takes several at once, separated by commas.
        rival: A field that sets the same thing another way. One of the two declares it.
    """

    help: str
    metavar: str | None = None
    bounds: Bounds | None = None
    words: tuple[str, ...] = ()
    rival: str | None = None


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    """Where the data is, how it is read, and which of its rows are held out."""

    train: Annotated[
        Path,
        Flag(
            "Training data: a table, a folder of class folders, parallel text, or hf:NAME:SPLIT.",
            "PATH",
        ),
    ]
    eval: Annotated[
        Path | tuple[Path, ...] | None,
        Flag("Validation data. May repeat. Default: rows held out of --train.", "PATH"),
    ] = None
    test: Annotated[Path | None, Flag("Test data, scored once at the end.", "PATH")] = None
    unlabelled: Annotated[
        Path | None, Flag("Rows without labels, for a method with consistency.", "PATH")
    ] = None
    text: Annotated[
        tuple[str, ...],
        Flag("Input column, by name or by position from 0. May repeat.", "COL"),
    ] = ()
    label: Annotated[
        str | tuple[str, ...] | None,
        Flag("Label column. Repeat it for several columns of 0 and 1.", "COL"),
    ] = None
    task: Annotated[str | None, Flag("Task type. Default: inferred from the labels.")] = None
    source: Annotated[
        str | None, Flag("Language to translate from: a file ending or a column.", "LANG")
    ] = None
    target: Annotated[
        str | None, Flag("Language to translate into: a file ending or a column.", "LANG")
    ] = None
    label_separator: Annotated[
        str | None, Flag("What joins several labels in a cell. Default: | ; or a comma.", "TEXT")
    ] = None
    decimal_mark: Annotated[
        DecimalMark | None, Flag("Says whether a label such as 1.200 is 1.2 (point) or 1200.")
    ] = None
    as_written: Annotated[
        bool, Flag("Do not merge spellings, split labels, find entities or join subwords unasked.")
    ] = False
    limit: Annotated[
        int | None, Flag("Train on a stratified sample of N rows.", "N", _POSITIVE)
    ] = None
    holdout: Annotated[
        float,
        Flag("Share of --train to validate on, without --eval. 0 trains on all.", "X", _FRACTION),
    ] = HOLDOUT
    fold: Annotated[
        str | None, Flag("Hold out fold K of N from --train, as compare --folds does.", "K/N")
    ] = None
    split_seed: Annotated[
        int | None,
        Flag("Random seed for the held-out rows and --limit. Default: --seed.", "N", _SEED),
    ] = None
    copies: Annotated[
        Copies | None,
        Flag("Where copies and near copies of a row go in a split. Default: together."),
    ] = None

    def __post_init__(self) -> None:
        _check_values(self)
        if self.held_fold and self.eval:
            raise TorchdropError(
                "Folds are held out of --train, in place of --eval. Leave --eval out, or pass that "
                "file as --test."
            )
        if self.holdout not in (0, HOLDOUT) and (self.eval or self.fold):
            other = "--eval" if self.eval else "--fold"
            raise TorchdropError(f"--holdout and {other} both choose the eval rows. Pass one.")
        self._check_languages()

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

    @property
    def evals(self) -> tuple[Path, ...]:
        """The eval files. The first is also scored during training, and decides ``keep``."""
        return (self.eval,) if isinstance(self.eval, Path) else self.eval or ()

    @property
    def has_eval(self) -> bool:
        """Whether the run has an eval split: a file, a fold, or held-out rows."""
        return bool(self.eval or self.fold or self.holdout)

    @property
    def held_fold(self) -> tuple[int, int] | None:
        """``fold`` as two numbers: the fold that is held out, from 1, and the number of folds."""
        if self.fold is None:
            return None
        if found := re.fullmatch(r"(\d+)/(\d+)", self.fold):
            held, count = int(found[1]), int(found[2])
            if count > 1 and 1 <= held <= count:
                return held, count
        raise TorchdropError(
            f"--fold takes a fold and the number of folds, such as 2/5, not {self.fold!r}."
        )


@dataclass(frozen=True, kw_only=True)
class TrainingSettings:
    """How to train, on rows from anywhere. None leaves the choice to the run."""

    model: Annotated[
        str,
        Flag(
            "Hub name, model folder, scratch/vit, scratch/resnet18 or scratch/transformer.", "NAME"
        ),
    ]
    method: Annotated[
        str, Flag("Regulariser, such as unidrop+moredrop, rdrop:p=0.2, default or none.", "SPEC")
    ]
    metric: Annotated[
        str | None,
        Flag("Main metric, such as accuracy, f1_macro, matthews, pearson, rmse or bleu.", "NAME"),
    ] = None
    epochs: Annotated[
        float | None,
        Flag("Number of epochs. Default: chosen for the model and the data.", "N", _POSITIVE),
    ] = None
    max_steps: Annotated[
        int | None,
        Flag("Number of optimiser updates, in place of --epochs.", "N", _POSITIVE, rival="epochs"),
    ] = None
    lr: Annotated[
        float | None, Flag("Peak learning rate. Default: chosen for the model.", "RATE", _POSITIVE)
    ] = None
    batch_size: Annotated[
        int | None, Flag("Rows per batch. Default: chosen for the model.", "N", _POSITIVE)
    ] = None
    accumulate: Annotated[int, Flag("Batches per optimiser update.", "N", _POSITIVE)] = 1
    max_length: Annotated[
        int | None, Flag("Truncate texts to this many tokens.", "N", _POSITIVE)
    ] = None
    seed: Annotated[
        int, Flag("Random seed for new weights, noise, data order and splits.", "N", _SEED)
    ] = 0
    precision: Annotated[
        Precision, Flag("Floating-point precision. auto chooses for the hardware.")
    ] = "auto"
    class_weight: Annotated[
        ClassWeight | None, Flag("Give every class the same total weight in the loss.")
    ] = None
    keep: Annotated[Keep, Flag("Weights to save: the best by --metric, or the last.")] = "last"
    optimizer: Annotated[Optimizer | None, Flag("Optimiser. Default: chosen for the model.")] = None
    schedule: Annotated[Schedule | None, Flag("Learning-rate schedule after warm-up.")] = None
    warmup: Annotated[
        float | None,
        Flag("Number of warm-up updates. Below 1, a fraction of all updates.", "N", _NOT_NEGATIVE),
    ] = None
    weight_decay: Annotated[
        float | None, Flag("Weight decay. Default: chosen for the model.", "X", _NOT_NEGATIVE)
    ] = None
    label_smoothing: Annotated[
        float | None,
        Flag("Label smoothing. Default: 0.1 for translation, otherwise 0.", "X", _FRACTION),
    ] = None
    batch_tokens: Annotated[
        int | None,
        Flag("Tokens per batch, in place of --batch-size.", "N", _POSITIVE, rival="batch_size"),
    ] = None
    prefix: Annotated[
        str | None, Flag("Text to put before each input text, as T5 and e5 need.", "TEXT")
    ] = None
    beams: Annotated[int | None, Flag("Beam search width. Default: 5.", "N", _POSITIVE)] = None
    vocab_size: Annotated[
        int | None, Flag("Size of scratch/transformer's joint BPE vocabulary.", "N", _POSITIVE)
    ] = None
    bleu_tokenize: Annotated[BleuTokenize | None, Flag("sacreBLEU tokenizer. Default: 13a.")] = None
    augment: Annotated[
        tuple[str, ...],
        Flag("Image augmentations, separated by commas.", "NAMES", words=AUGMENTATIONS),
    ] = ()
    image_size: Annotated[
        int | None, Flag("Resize images to this width and height, in pixels.", "N", _POSITIVE)
    ] = None
    workers: Annotated[int, Flag("Number of data-loading processes.", "N", _NOT_NEGATIVE)] = 0
    trust_remote_code: Annotated[
        bool, Flag("Allow a model to run its own code, or to load pickled weights.")
    ] = False
    eval_every: Annotated[
        int | None,
        Flag(
            "Updates between evaluations. Default: one epoch, or a few short ones.", "N", _POSITIVE
        ),
    ] = None
    plugin: Annotated[
        tuple[str, ...],
        Flag("Python file or module that defines your own methods. May repeat.", "FILE_OR_MODULE"),
    ] = ()
    head: Annotated[
        Head,
        Flag("How the head starts: at random, or fitted on the frozen model's features (probe)."),
    ] = "random"
    strength: Annotated[
        str | None,
        Flag("Factor on the method's rates. auto measures one that suits the model.", "X|auto"),
    ] = None
    report_to: Annotated[
        tuple[str, ...],
        Flag("Also log to tensorboard, wandb, mlflow or another of transformers' loggers.", "NAME"),
    ] = ()
    probe_temperature: Annotated[
        float | None, Flag("Divide a probe's logits by this before fine-tuning.", "T", _POSITIVE)
    ] = None
    white_level: Annotated[
        float | None,
        Flag("Pixel value of white in 16-bit or float images: 4095 for 12 bits.", "N", _POSITIVE),
    ] = None
    read_as: Annotated[
        ReadAs | None,
        Flag("How several text columns are read. Default: chosen for the model and the data."),
    ] = None
    features: Annotated[
        SentenceFeatures | None,
        Flag(
            "What a probe reads of a sentence encoder: its own vector (default), or pooled tokens."
        ),
    ] = None
    long_texts: Annotated[
        LongTexts | None,
        Flag("How a probe reads a text over the limit. Default: windows, or cut at --max-length."),
    ] = None
    max_grad_norm: Annotated[
        float | None,
        Flag(
            "Clip gradients to this norm, or at 0 not at all. Default: mostly 1.",
            "X",
            _NOT_NEGATIVE,
        ),
    ] = None
    patience: Annotated[
        int | None,
        Flag("With --keep best, stop after N evaluations that are no better.", "N", _POSITIVE),
    ] = None
    compile: Annotated[
        bool, Flag("Train with torch.compile, on batches that are padded to a few fixed shapes.")
    ] = False

    def __post_init__(self) -> None:
        _check_values(self)
        if self.batch_size and self.batch_tokens:
            raise TorchdropError("Pass --batch-size or --batch-tokens, not both.")
        if "none" in self.augment and len(set(self.augment)) > 1:
            raise TorchdropError("--augment none cannot be combined with other augmentations.")
        if self.patience and self.keep != "best":
            raise TorchdropError("--patience goes back to the best weights. Add --keep best.")
        self._check_strength()

    def _check_strength(self) -> None:
        if self.strength is None or self.strength == "auto":
            return
        with suppress(ValueError):
            if _NOT_NEGATIVE.accepts(float(self.strength)):
                return
        raise TorchdropError(
            f"--strength must be auto or a number of 0 or more, not {self.strength!r}."
        )

    def to_json(self) -> dict[str, Any]:
        """Return every field by name, with paths as strings and tuples as lists."""
        return {name: _as_json(value) for name, value in vars(self).items()}


@dataclass(frozen=True, kw_only=True)
class Settings(TrainingSettings, DataSettings):
    """Everything that decides the result of a run on files.

    Raises:
        TorchdropError: If a value is out of bounds, or two values conflict.
    """

    def __post_init__(self) -> None:
        DataSettings.__post_init__(self)
        TrainingSettings.__post_init__(self)
        if not self.has_eval and (self.keep == "best" or self.eval_every):
            needing = "--keep best" if self.keep == "best" else "--eval-every"
            raise TorchdropError(
                f"{needing} needs rows to evaluate on, and --holdout 0 leaves none. "
                "Pass --eval, or leave one of the two out."
            )

    def with_training(self, resolved: TrainingSettings) -> "Settings":
        """Return these settings with the choices that a run has filled in."""
        return replace(
            self, **{f.name: getattr(resolved, f.name) for f in fields(TrainingSettings)}
        )

    @property
    def data_seed(self) -> int:
        """The seed that chooses rows: ``split_seed``, or else ``seed``."""
        return self.seed if self.split_seed is None else self.split_seed


FLAGS: dict[str, Flag] = {field.name: get_args(field.type)[1] for field in fields(Settings)}
"""The declaration of each flag, by field name."""
_TYPES = {field.name: get_args(field.type)[0] for field in fields(Settings)}


def flag(field: str) -> str:
    """Return a field's spelling on the command line, such as ``--max-steps``."""
    return "--" + field.replace("_", "-")


def value_types(name: str) -> tuple[Any, ...]:
    """Return the types that a field's value may have, leaving out None."""
    hint = _TYPES[name]
    members = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    return tuple(member for member in members if member is not NoneType)


def _check_values(settings: DataSettings | TrainingSettings) -> None:
    for name, value in vars(settings).items():
        _check_value(name, value)


def _check_value(name: str, value: Any) -> None:
    if value is None:
        return
    declared, kind = FLAGS[name], value_types(name)[0]
    if declared.bounds and not declared.bounds.accepts(value):
        raise TorchdropError(f"{flag(name)} must be {declared.bounds.wording}, not {value}.")
    if declared.words:
        _check_choices(name, value, declared.words)
    elif get_origin(kind) is Literal:
        _check_choices(name, [value], get_args(kind))


def _check_choices(name: str, values: Iterable[str], choices: Collection[str]) -> None:
    for value in values:
        if value not in choices:
            raise TorchdropError(
                f"{flag(name)} cannot be {value!r}.{suggest(value, choices)} "
                f"The choices are: {', '.join(choices)}."
            )


def _as_json(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_as_json(item) for item in value]
    return str(value) if isinstance(value, Path) else value
