"""``torchdrop compare``."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from torchdrop.cli.options import option
from torchdrop.cli.shared import with_settings
from torchdrop.cli.stops import explain_stops
from torchdrop.settings import Settings
from torchdrop.study.presets import load_preset

if TYPE_CHECKING:
    from torchdrop.study.comparison.preparation import CompareRequest

_Out = Annotated[Path, option("DIR", "The comparison's folder. Runs that are there are reused.")]
_Methods = Annotated[
    list[str] | None,
    option("SPEC", "May repeat, and sweep as moredrop:p=0.1/0.3. By default, a set that fits."),
]
_Seeds = Annotated[int | None, option("N", "Runs of each method, from --seed on. By default 5.")]
_Baseline = Annotated[str | None, option("SPEC", "What to compare with, in place of default.")]
_Folds = Annotated[int | None, option("K", "Cross-validate on --train, in place of --eval.")]
_Jobs = Annotated[int | None, option("N", "Runs at a time. By default, one for each GPU or core.")]
_Threads = Annotated[int, option("N", "CPU threads for each run.")]
_Ray = Annotated[str | None, option("ADDRESS", "Run on a Ray cluster: HOST:PORT, auto or local.")]
_Models = Annotated[bool, typer.Option(help="Keep each run's model, and the best in best/.")]


@with_settings
def compare(
    ctx: typer.Context,
    settings: Settings,
    out: _Out,
    method: _Methods = None,
    seeds: _Seeds = None,
    baseline: _Baseline = None,
    folds: _Folds = None,
    jobs: _Jobs = None,
    threads: _Threads = 1,
    ray: _Ray = None,
    models: _Models = True,
) -> None:
    """Find out which regulariser helps on your data, over several seeds."""
    from torchdrop.study.comparison.preparation import CompareRequest

    about, published = None, {}
    if name := ctx.params["preset"]:
        preset, about = load_preset(name), name
        if all(getattr(settings, key) == preset.settings[key] for key in ("model", "metric")):
            published = {a.method: a.published for a in preset.arms if a.published is not None}
        if published:
            about += f". Its published figures are for {preset.data}"
    request = CompareRequest(
        settings,
        out,
        methods=method or (),
        seeds=seeds,
        baseline=baseline,
        folds=folds,
        jobs=jobs,
        threads=threads,
        ray=ray,
        save_models=models,
        preset=about,
        published=published,
    )
    compare_aloud(request)


def compare_aloud(request: "CompareRequest") -> None:
    with explain_stops(request.out):
        from torchdrop.cli.terminal import terminal
        from torchdrop.report import as_text
        from torchdrop.study.comparison import execution

        with terminal("Done, %") as reporter:
            finished = execution.compare(request, reporter)
    print(f"\n{as_text(finished.comparison)}\n\n{'Report':<9} {finished.page}")
    print(f"{'Model':<9} {finished.model}")
