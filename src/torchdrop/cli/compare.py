"""``torchdrop compare``."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from torchdrop.cli.config import Config, Preset
from torchdrop.cli.options import option, with_settings
from torchdrop.cli.stops import explain_stops
from torchdrop.settings import FLAGS, Settings
from torchdrop.study.budget import parse_budget
from torchdrop.study.presets import load_preset

if TYPE_CHECKING:
    from torchdrop.study.comparison.preparation import CompareRequest

_Out = Annotated[Path, option("DIR", "Folder for the comparison. Runs in it are reused.")]
_Methods = Annotated[
    list[str] | None,
    option(
        "SPEC",
        "Method to compare. May repeat. moredrop:p=0.1/0.3 tries each value. "
        "Default: a set of methods that fit the model.",
    ),
]
_Seeds = Annotated[
    int | None,
    option("N", "Runs per method, counting up from --seed. Default: 5, or as --budget allows."),
]
_Baseline = Annotated[
    str | None, option("SPEC", "Method to compare against. Default: the model's own dropout.")
]
_Folds = Annotated[int | None, option("K", "Cross-validate on --train, in place of --eval.")]
_Jobs = Annotated[int | None, option("N", "Runs in parallel. Default: one per GPU or CPU core.")]
_Threads = Annotated[int, option("N", "CPU threads per run.")]
_Ray = Annotated[str | None, option("ADDRESS", "Run on a Ray cluster: HOST:PORT, auto or local.")]
_Budget = Annotated[
    str | None, option("TIME", "Fit the seeds and methods into this time, such as 30m or 2h.")
]
_Models = Annotated[bool, typer.Option(help="Save each run's model, and the best one in best/.")]


@with_settings([name for name in FLAGS if name not in ("method", "fold")])
def compare(
    given: dict[str, Any],
    out: _Out,
    method: _Methods = None,
    seeds: _Seeds = None,
    budget: _Budget = None,
    baseline: _Baseline = None,
    folds: _Folds = None,
    jobs: _Jobs = None,
    threads: _Threads = 1,
    ray: _Ray = None,
    models: _Models = True,
    config: Config = None,
    preset: Preset = None,
) -> None:
    """Find out which regulariser helps on your data, over several seeds."""
    from torchdrop.study.comparison.preparation import CompareRequest

    settings = Settings(method="default", **given)
    description, published = _describe_preset(preset, settings) if preset else (None, {})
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
        preset=description,
        published=published,
        budget=None if budget is None else parse_budget(budget),
    )
    compare_and_print(request)


def _describe_preset(name: str, settings: Settings) -> tuple[str, dict[str, float]]:
    """Return the preset's line in the report, and its paper's scores if they are comparable."""
    preset = load_preset(name)
    published = {arm.method: arm.published for arm in preset.arms if arm.published is not None}
    comparable = all(getattr(settings, key) == preset.settings[key] for key in ("model", "metric"))
    if published and comparable:
        return f"{name}. Its published figures are for {preset.data}", published
    return name, {}


def compare_and_print(request: "CompareRequest") -> None:
    """Run a comparison with a progress bar, then print its report and where its files are."""
    with explain_stops(request.out):
        from torchdrop.cli.terminal import terminal
        from torchdrop.plugins import load_plugins
        from torchdrop.report import as_text
        from torchdrop.study.comparison import execution

        load_plugins(request.settings.plugin)
        with terminal("Done, %") as reporter:
            finished = execution.compare(request, reporter)
    print(f"\n{as_text(finished.comparison)}\n\n{'Report':<9} {finished.page}")
    print(f"{'Model':<9} {finished.model}")
