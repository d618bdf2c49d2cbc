"""Writes a report from what is on disk: a fit, a comparison, a single run, or a table of scores."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from jinja2 import UndefinedError

from torchdrop.errors import TorchdropError
from torchdrop.report import as_text, fit_as_text, write_fit_page, write_report
from torchdrop.report.fit.mistakes import with_texts
from torchdrop.study.comparison import outputs
from torchdrop.study.comparison.collecting import collect, single_run
from torchdrop.study.comparison.journal import JOURNAL
from torchdrop.study.comparison.own_scores import judge_table
from torchdrop.study.comparison.plan import PLAN_FILE, Plan, lock_comparison
from torchdrop.training.folder import RunFolder, read_result


def redraw_report(
    source: Path,
    out: Path | None = None,
    *,
    metric: str | None = None,
    baseline: str | None = None,
    lower_is_better: bool | None = None,
) -> tuple[str, Path]:
    """Write the report of ``source``. The arguments are those of ``torchdrop report``.

    Returns:
        The report as text for the terminal, and the path of its page.

    Raises:
        TorchdropError: If ``source`` holds no scores, or the report would replace other files.
    """
    if source.name in ("result.json", PLAN_FILE) and _has_runs(source.parent):
        source = source.parent
    saved = outputs.read_comparison(source / outputs.COMPARISON if source.is_dir() else source)
    if not source.is_dir() and saved is None:
        comparison = judge_table(source, metric, baseline, lower_is_better)
        return as_text(comparison), _publish_elsewhere(comparison, out or _folder_beside(source))
    if metric or baseline or lower_is_better is not None:
        raise TorchdropError(
            "--metric, --baseline and --lower-is-better are for a table of scores. To change a "
            "comparison's metric or baseline, repeat its command with that flag."
        )
    result = read_result(source)
    is_fit = result is not None and "fit" in result
    plan = Plan.load(source) if _has_runs(source) and not is_fit else None
    try:
        if plan is None and result is not None:
            return _redraw_run(result, source, out or source)
        return _redraw_comparison(plan, saved, source, out)
    except (LookupError, TypeError, AttributeError, UndefinedError) as error:
        raise TorchdropError(
            f"The results in {source} are not as torchdrop wrote them ({type(error).__name__}: "
            f"{error}). Restore the edited file, or repeat the command that made it."
        ) from error


def _redraw_comparison(
    plan: Plan | None, saved: dict[str, Any] | None, source: Path, out: Path | None
) -> tuple[str, Path]:
    found = _most_complete(plan, source, saved) if plan else saved
    if found is None:
        raise _no_scores_error(source)
    home = _own_folder(source)
    if home is None or (out and out.resolve() != home.resolve()):
        return as_text(found), _publish_elsewhere(found, out or _folder_beside(source))
    # There is no lock, so that a comparison that is under way can be shown.
    return as_text(found), outputs.publish(found, home)


def _redraw_run(result: dict[str, Any], folder: Path, out: Path) -> tuple[str, Path]:
    with lock_comparison(out):
        outputs.check_page(out)
        if "fit" in result:
            result = with_texts(result, folder)
            return fit_as_text(result, folder), write_fit_page(result, folder, out)
        comparison = single_run(folder, result)
        return as_text(comparison), write_report(comparison, out, page_only=True)


def _most_complete(plan: Plan, folder: Path, saved: dict[str, Any] | None) -> dict[str, Any]:
    """Collect the runs again, unless the saved comparison has more, as after a partial copy."""
    try:
        fresh = collect(plan, folder)
    except TorchdropError:
        if saved is None:
            raise
        return saved
    return saved if saved and _count_scores(saved) > _count_scores(fresh) else fresh


def _count_scores(comparison: dict[str, Any]) -> int:
    return sum(score is not None for arm in comparison["arms"] for score in arm["scores"])


def _own_folder(source: Path) -> Path | None:
    """Return the folder that a comparison lives in, or None for a renamed ``comparison.json``."""
    if source.is_dir():
        return source
    return source.parent if source.name == outputs.COMPARISON else None


def _has_runs(folder: Path) -> bool:
    return (folder / "runs").is_dir() or read_result(folder) is not None


def _folder_beside(file: Path) -> Path:
    return file.with_name(f"{file.name.removesuffix('.gz').rpartition('.')[0] or file.name}-report")


def _publish_elsewhere(comparison: dict[str, Any], out: Path) -> Path:
    with lock_comparison(out):
        outputs.check_replaceable(out)
        if (out / JOURNAL).exists():
            outputs.check_empty(out)
        return outputs.publish(comparison, out)


def _no_scores_error(folder: Path) -> TorchdropError:
    if RunFolder(folder, overwrite=False).can_resume() or (folder / PLAN_FILE).exists():
        return TorchdropError(f"No run in {folder} has finished. Repeat its command to resume.")
    return TorchdropError(
        f"{folder} holds no run and no comparison. Give the --out of torchdrop fit, train or "
        "compare, or a table of scores."
    )
