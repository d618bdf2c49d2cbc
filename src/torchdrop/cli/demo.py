"""``torchdrop demo``."""

from pathlib import Path
from typing import Annotated, Any

import typer

from torchdrop.cli.stops import explain_stops
from torchdrop.errors import TorchdropError
from torchdrop.study.settings import Settings

METHODS = ("none", "unidrop+moredrop")
EPOCHS = 10
_DATA = "torchdrop-digits.parquet"


def demo(
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the two runs go.")] = Path(
        "runs/demo"
    ),
) -> None:
    """Train a small ViT on handwritten digits, without and with dropout. Offline."""
    print(
        f"Training scratch/vit on scikit-learn's handwritten digits for {EPOCHS} epochs, "
        "without dropout and with UniDrop + MoReDrop.",
        flush=True,
    )
    with explain_stops(out):
        from torchdrop.cli.terminal import terminal
        from torchdrop.study.run import run

        data, results = _prepare(out), []
        for method in METHODS:
            settings = Settings("scratch/vit", data, method, epochs=EPOCHS)
            with terminal(method, facts=False) as reporter:
                results.append(run(settings, out / method, overwrite=True, reporter=reporter))
    _print_table(results, out)


def _prepare(out: Path) -> Path:
    """Write the digits. The demo replaces its own earlier runs, and nobody else's."""
    from torchdrop.data.digits import write_digits
    from torchdrop.study.folder import read_result

    for method in METHODS:
        earlier = read_result(out / method)
        if earlier and Path(earlier["settings"]["train"]).name != _DATA:
            raise TorchdropError(
                f"{out / method} holds a run that is not the demo's. Choose another --out."
            )
    try:
        out.mkdir(parents=True, exist_ok=True)
        write_digits(out / _DATA)
    except OSError as error:
        raise TorchdropError(f"--out {out} cannot be written to: {error.strerror}.") from None
    return out / _DATA


def _print_table(results: list[dict[str, Any]], out: Path) -> None:
    rows = results[0]["rows"]
    print(f"\n{rows['train']:,} images to train on, {rows['eval']:,} held out.\n")
    print(f"{'method':<18}{'accuracy':>9}{'errors':>8}{'seconds':>9}")
    for result in results:
        accuracy = result["metrics"]["accuracy"]
        errors = round((1 - accuracy) * rows["eval"])
        print(f"{result['method']:<18}{accuracy:>9.3f}{errors:>8}{result['seconds']:>9.0f}")
    print(
        "\nThis is one seed on a small set: a gap of a few images is noise, either way.\n"
        f"The runs are in {out}. For your own data, see `torchdrop train --help`."
    )
