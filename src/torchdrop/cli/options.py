"""The flags that commands share, each described once."""

from pathlib import Path
from typing import Annotated, Any

import typer

from torchdrop import settings
from torchdrop.cli.config import load_config, use_preset


def option(metavar: str, help: str, **more: Any) -> Any:
    return typer.Option(metavar=metavar, help=help, **more)


Model = Annotated[
    str,
    option(
        "NAME",
        "A Hub name, a model folder, scratch/vit, scratch/resnet18 or scratch/transformer.",
    ),
]
Train = Annotated[
    Path, option("PATH", "A table, a folder of class folders, parallel text, or hf:NAME:SPLIT.")
]
Method = Annotated[str, option("SPEC", "Such as unidrop+moredrop, rdrop:p=0.2, default or none.")]
Out = Annotated[Path, option("DIR", "The run folder. An unfinished run there is resumed.")]
Eval = Annotated[
    list[Path] | None,
    option("PATH", "Data to score on; may repeat. By default, a held-out fifth of --train."),
]
Test = Annotated[Path | None, option("PATH", "Data to score once, at the end.")]
Text = Annotated[
    list[str] | None, option("COL", "The input column, by name or from 0. Twice for pairs.")
]
Label = Annotated[
    list[str] | None, option("COL", "The label column. Repeat it for several columns of 0 and 1.")
]
Task = Annotated[settings.TaskName | None, typer.Option(help="By default, told from the labels.")]
Metric = Annotated[
    str | None,
    option("NAME", "Such as accuracy, f1_macro, matthews, pearson, rmse or bleu."),
]
Epochs = Annotated[float | None, option("N", "By default, to suit the model and the data.")]
MaxSteps = Annotated[int | None, option("N", "Train for this many updates, in place of --epochs.")]
Lr = Annotated[float | None, option("RATE", "Peak learning rate. By default, to suit the model.")]
BatchSize = Annotated[int | None, option("N", "Rows in a batch. By default, to suit the model.")]
Accumulate = Annotated[int, option("N", "Batches in an update.")]
MaxLength = Annotated[int | None, option("N", "Cut texts to this many tokens.")]
Limit = Annotated[int | None, option("N", "Train on a seeded, stratified subset of N rows.")]
Seed = Annotated[int, option("N", "Fixes the weights, the noise, the order and the splits.")]
SplitSeed = Annotated[
    int | None, option("N", "Fixes the held-out rows and --limit, in place of --seed.")
]
Fold = Annotated[str | None, option("K/N", "Hold out part K of N from --train, as --folds does.")]
EvalEvery = Annotated[int | None, option("N", "Updates between evaluations. By default, an epoch.")]
Precision = Annotated[settings.Precision, typer.Option(help="auto suits the hardware.")]
ClassWeight = Annotated[
    settings.ClassWeight | None, typer.Option(help="Weigh every class the same in the loss.")
]
Keep = Annotated[
    settings.Keep, typer.Option(help="Save the last weights, or the best on --metric.")
]
Optimizer = Annotated[settings.Optimizer | None, typer.Option(help="By default, the model's.")]
Schedule = Annotated[settings.Schedule | None, typer.Option(help="The rate after the warm-up.")]
Warmup = Annotated[float | None, option("N", "Warm-up updates, or below 1 a share of the run.")]
WeightDecay = Annotated[float | None, option("X", "By default, to suit the model.")]
LabelSmoothing = Annotated[float | None, option("X", "By default 0.1 in translation, else 0.")]
BatchTokens = Annotated[int | None, option("N", "Tokens in a batch, in place of --batch-size.")]
Source = Annotated[str | None, option("LANG", "Translate from this file ending or column.")]
Target = Annotated[str | None, option("LANG", "Translate into this file ending or column.")]
Prefix = Annotated[str | None, option("TEXT", "Goes before each source, as T5's instruction.")]
Beams = Annotated[int | None, option("N", "The width of the beam search. By default 5.")]
VocabSize = Annotated[int | None, option("N", "The size of scratch/transformer's joint BPE.")]
BleuTokenize = Annotated[
    settings.BleuTokenize | None, typer.Option(help="sacreBLEU's tokenizer. By default 13a.")
]
Augment = Annotated[
    list[str] | None, option("NAMES", f"Of {', '.join(settings.AUGMENTATIONS)}; as crop,flip.")
]
ImageSize = Annotated[int | None, option("N", "The side that images are brought to, in pixels.")]
Workers = Annotated[int, option("N", "Processes that decode and batch the data meanwhile.")]
TrustRemoteCode = Annotated[
    bool, typer.Option("--trust-remote-code", help="Let a model run its own code, or be a pickle.")
]
Config = Annotated[
    Path | None,
    option(
        "FILE",
        "TOML, YAML or JSON with values for these flags, or a run's result.json.",
        callback=load_config,
        is_eager=True,
    ),
]
Preset = Annotated[
    str | None,
    option(
        "NAME",
        "A paper's settings and methods, from `torchdrop presets`.",
        callback=use_preset,
        is_eager=True,
    ),
]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace the run in --out, once this one has finished.")
]
