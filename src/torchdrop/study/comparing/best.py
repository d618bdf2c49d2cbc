"""``best/``: the recommended arm's run, ready for ``predict``."""

from __future__ import annotations

import shutil
from functools import partial
from pathlib import Path
from typing import Any

from torchdrop.study.comparing.collecting import read_history
from torchdrop.study.comparing.plan import Plan
from torchdrop.study.folder import ANSWERS, RunFolder, read_result


def median_run(comparison: dict[str, Any], plan: Plan, out: Path) -> Path:
    """The recommended arm's middle seed, or the worse of two: the best seed would flatter it."""
    arm = next(arm for arm in comparison["arms"] if arm["method"] == comparison["recommended"])
    scored = [(x, seed) for x, seed in zip(arm["scores"], plan.seeds, strict=True) if x is not None]
    scored.sort(reverse=comparison["lower_is_better"])
    return plan.slots(arm["method"], scored[(len(scored) - 1) // 2][1])[0].path(out)


def copy_best(run: Path, best: Path) -> bool:
    """Copy a run to ``best``, and say whether it has a model. The user's files there stay."""
    result, earlier = read_result(run), read_result(best)
    assert result is not None
    has_model = (run / "model").is_dir()
    if result != earlier and (has_model or earlier):  # an earlier recommendation must not linger
        folder = RunFolder(best, overwrite=True)
        with folder.claim():
            save = partial(_copy, run / "model") if has_model else None
            folder.publish(result, read_history(run), save, (run / ANSWERS).read_bytes())
    return has_model


def _copy(source: Path, destination: Path) -> None:
    shutil.copytree(source, destination)
