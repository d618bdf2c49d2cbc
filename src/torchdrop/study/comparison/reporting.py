"""``torchdrop report``: draws the report of whatever it is given."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchdrop.errors import TorchdropError
from torchdrop.report import write_report
from torchdrop.study.comparison import outputs
from torchdrop.study.comparison.collecting import collect, single_run
from torchdrop.study.comparison.journal import JOURNAL
from torchdrop.study.comparison.own_scores import judge_table
from torchdrop.study.comparison.plan import Plan, lock_comparison
from torchdrop.training.folder import RunFolder, read_result


@dataclass(frozen=True)
class Request:
    """Each field is an argument of ``torchdrop report``."""

    source: Path
    out: Path | None = None
    metric: str | None = None
    baseline: str | None = None
    lower_is_better: bool | None = None


def report(request: Request) -> tuple[dict[str, Any], Path]:
    """Return the comparison, and the page that was drawn of it."""
    source = request.source
    if source.name in ("result.json", "plan.json") and _has_runs(source.parent):
        source = source.parent
    saved = outputs.read_comparison(source / outputs.COMPARISON if source.is_dir() else source)
    if not source.is_dir() and saved is None:
        comparison = judge_table(source, request.metric, request.baseline, request.lower_is_better)
        return comparison, _publish_apart(comparison, request.out or _beside(source))
    if request.metric or request.baseline or request.lower_is_better is not None:
        raise TorchdropError(
            "--metric, --baseline and --lower-is-better are for a table of scores. To change a "
            "comparison's metric or baseline, repeat its command with that flag."
        )
    plan = Plan.load(source) if _has_runs(source) else None
    if plan is None and (result := read_result(source)) is not None:
        comparison, out = single_run(source, result), request.out or source
        with lock_comparison(out):
            outputs.check_page(out)
            return comparison, write_report(comparison, out, page_only=True)
    found = _fullest(plan, source, saved) if plan else saved
    if found is None:
        raise _nothing_in(source)
    home = (
        source if source.is_dir() else source.parent if source.name == outputs.COMPARISON else None
    )
    if home is None or (request.out and request.out.resolve() != home.resolve()):
        return found, _publish_apart(found, request.out or _beside(source))
    return found, outputs.publish(found, home)  # unlocked, to show a comparison that is under way


def _fullest(plan: Plan, folder: Path, saved: dict[str, Any] | None) -> dict[str, Any]:
    """A folder that was copied in part may have lost runs that its saved comparison still has."""
    try:
        fresh = collect(plan, folder)
    except TorchdropError:
        if saved is None:
            raise
        return saved
    return saved if saved and _scores(saved) > _scores(fresh) else fresh


def _scores(comparison: dict[str, Any]) -> int:
    return sum(score is not None for arm in comparison["arms"] for score in arm["scores"])


def _has_runs(folder: Path) -> bool:
    return (folder / "runs").is_dir() or read_result(folder) is not None


def _beside(file: Path) -> Path:
    return file.with_name(f"{file.name.removesuffix('.gz').rpartition('.')[0] or file.name}-report")


def _publish_apart(comparison: dict[str, Any], out: Path) -> Path:
    with lock_comparison(out):
        outputs.check_replaceable(out)
        if (out / JOURNAL).exists():
            outputs.check_empty(out)
        return outputs.publish(comparison, out)


def _nothing_in(folder: Path) -> TorchdropError:
    if RunFolder(folder, overwrite=False).can_resume() or (folder / "plan.json").exists():
        return TorchdropError(f"No run in {folder} has finished. Repeat its command to resume.")
    return TorchdropError(
        f"{folder} holds no run and no comparison. Give the --out of torchdrop train or compare, "
        "or a table of scores."
    )
