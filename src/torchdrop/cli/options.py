"""The flags that commands share, each described once."""

from pathlib import Path
from typing import Annotated, Any

import typer

from torchdrop.cli.config import load_config
from torchdrop.study import settings


def _option(metavar: str, help: str, **more: Any) -> Any:
    return typer.Option(metavar=metavar, help=help, **more)


Model = Annotated[str, _option("NAME", "A Hub name, a model folder, or scratch/vit.")]
Train = Annotated[
    Path, _option("PATH", "CSV, TSV, JSON Lines or Parquet, or a folder of class folders.")
]
Method = Annotated[str, _option("SPEC", "Such as unidrop+moredrop, rdrop:p=0.2, default or none.")]
Out = Annotated[Path, _option("DIR", "The run folder. An unfinished run there is resumed.")]
Eval = Annotated[
    Path | None, _option("PATH", "Data to score on. By default, a held-out fifth of --train.")
]
Test = Annotated[Path | None, _option("PATH", "Data to score once, at the end.")]
Text = Annotated[
    list[str] | None, _option("COL", "The input column, by name or from 0. Twice for pairs.")
]
Label = Annotated[str | None, _option("COL", "The label column, by name or from 0.")]
Task = Annotated[settings.TaskName | None, typer.Option(help="By default, told from the labels.")]
Metric = Annotated[
    str | None,
    _option("NAME", "accuracy, f1, f1_macro or matthews; pearson, spearman, rmse or mae."),
]
Epochs = Annotated[float | None, _option("N", "By default, to suit the model and the data.")]
MaxSteps = Annotated[int | None, _option("N", "Train for this many updates, in place of --epochs.")]
Lr = Annotated[float | None, _option("RATE", "Peak learning rate. By default, to suit the model.")]
BatchSize = Annotated[int | None, _option("N", "Rows in a batch. By default 32; 64 from scratch.")]
Accumulate = Annotated[int, _option("N", "Batches in an update.")]
MaxLength = Annotated[int | None, _option("N", "Cut texts to this many tokens.")]
Limit = Annotated[int | None, _option("N", "Train on a seeded, stratified subset of N rows.")]
Seed = Annotated[int, _option("N", "Fixes the weights, the noise, the order and the splits.")]
Precision = Annotated[settings.Precision, typer.Option(help="auto suits the hardware.")]
ClassWeight = Annotated[
    settings.ClassWeight | None, typer.Option(help="Weigh every class the same in the loss.")
]
Keep = Annotated[
    settings.Keep, typer.Option(help="Save the last weights, or the best on --metric.")
]
Config = Annotated[
    Path | None,
    _option(
        "FILE",
        "TOML, YAML or JSON with values for these flags, or a run's result.json.",
        callback=load_config,
        is_eager=True,
    ),
]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace the run in --out, once this one has finished.")
]
