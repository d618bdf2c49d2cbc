"""``torchdrop demo``."""

from pathlib import Path
from typing import Annotated

from torchdrop.cli.compare import compare_and_print
from torchdrop.cli.options import option
from torchdrop.cli.stops import explain_stops
from torchdrop.errors import TorchdropError
from torchdrop.settings import Settings

METHODS = ("unidrop+moredrop",)
SEEDS = 3
STEPS = 150


def demo(
    out: Annotated[Path, option("DIR", "Folder for the comparison.")] = Path("runs/demo"),
) -> None:
    """Compare UniDrop + MoReDrop with plain dropout and with none, on digits, offline."""
    print("A small ViT learns scikit-learn's handwritten digits from 300 images.\n", flush=True)
    with explain_stops(out):
        from torchdrop.study.comparison.preparation import CompareRequest

        settings = Settings(
            "scratch/vit",
            _write_digits(out),
            "default",
            limit=300,
            max_steps=STEPS,
            batch_size=32,
            eval_every=25,
            precision="fp32",
        )
    compare_and_print(CompareRequest(settings, out, METHODS, SEEDS))
    print("\nFor your own data, see `torchdrop compare --help`.")


def _write_digits(out: Path) -> Path:
    from torchdrop.cli.digits import write_digits

    file = out / "torchdrop-digits.parquet"
    try:
        out.mkdir(parents=True, exist_ok=True)
        write_digits(file)
    except OSError as error:
        raise TorchdropError(f"--out {out} cannot be written to: {error.strerror}.") from None
    return file
