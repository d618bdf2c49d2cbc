"""``torchdrop demo``."""

from pathlib import Path
from typing import Annotated

import typer

from torchdrop.cli.compare import compare_and_print
from torchdrop.cli.fit import fit_and_print
from torchdrop.cli.options import option
from torchdrop.cli.stops import explain_stops
from torchdrop.errors import TorchdropError
from torchdrop.settings import Settings
from torchdrop.study.fitting.request import FitRequest

METHODS = ("unidrop+moredrop",)
ROWS = 300
SEEDS = 3
STEPS = 150
BUDGET = 120


def demo(
    out: Annotated[Path, option("DIR", "Folder for the results.")] = Path("runs/demo"),
    fit: Annotated[bool, typer.Option("--fit", help="Show fit, and not compare.")] = False,
) -> None:
    """Show compare or fit on handwritten digits, offline."""
    model = "ResNet" if fit else "ViT"
    print(
        f"A small {model} learns scikit-learn's handwritten digits from 300 images.\n", flush=True
    )
    if fit:
        _fit(out)
    else:
        _compare(out)


def _fit(out: Path) -> None:
    with explain_stops(out):
        from torchdrop.cli.digits import drawn_rows, logistic_regression_accuracy

        train_rows, test_rows = drawn_rows(ROWS)
        train = _write_digits(out, "torchdrop-digits-train", train_rows)
        test = _write_digits(out, "torchdrop-digits-test", test_rows)
    given = {"test": test, "precision": "fp32"}
    fit_and_print(FitRequest(train, out, BUDGET, ("scratch/resnet18-quarter",), given))
    baseline = logistic_regression_accuracy(train_rows, test_rows)
    print(f"\nA logistic regression on the same pixels scores {baseline:.2%} on those test rows.")
    print("\nFor your own data, see `torchdrop fit --help`.")


def _compare(out: Path) -> None:
    with explain_stops(out):
        from torchdrop.study.comparison.preparation import CompareRequest

        settings = Settings(
            model="scratch/vit",
            train=_write_digits(out),
            method="default",
            limit=ROWS,
            max_steps=STEPS,
            batch_size=32,
            eval_every=25,
            precision="fp32",
        )
    compare_and_print(CompareRequest(settings, out, METHODS, SEEDS))
    print("\nFor your own data, see `torchdrop compare --help`.")


def _write_digits(
    out: Path, name: str = "torchdrop-digits", rows: list[int] | slice = slice(None)
) -> Path:
    from torchdrop.cli.digits import write_digits

    file = out / f"{name}.parquet"
    try:
        out.mkdir(parents=True, exist_ok=True)
        write_digits(file, rows)
    except OSError as error:
        raise TorchdropError(f"--out {out} cannot be written to: {error.strerror}.") from None
    return file
