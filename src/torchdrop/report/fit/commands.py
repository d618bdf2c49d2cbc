"""The commands that a user may want to run after ``fit``."""

from __future__ import annotations

import math
import shlex
from pathlib import Path

from torchdrop.report.fit.reading import Fit, Level
from torchdrop.report.reading import Stored
from torchdrop.settings import flag
from torchdrop.tasks import registry

_FEWEST_ANSWERED = 20


def next_commands(result: Stored, folder: Path) -> list[tuple[str, str]]:
    """Return each suggestion, with its command quoted for a POSIX shell."""
    fit: Fit = result["fit"]
    settings, run = result["settings"], _argument(folder)
    ending = "_images" if result["modality"] == "image" else ".csv"
    predict = ["predict", run, f"new{ending}"]
    repeat = ["fit", *(fit.get("arguments") or _data_arguments(result))]
    budget = ["--budget", _budget(fit["budget"])]
    commands = [("Use the model on new rows", predict)]
    if level := useful_level(fit["analysis"]["coverage"]):
        commands.append(
            (
                f"Answer only when sure (here {level['share']:.0%} answered, "
                f"{level['accuracy']:.1%} of them right)",
                [*predict, "--abstain-below", f"{level['threshold']:g}"],
            )
        )
    if "--no-fine-tune" in repeat:
        whole = [word for word in repeat if word != "--no-fine-tune"]
        commands.append(("Fine-tune it", [*whole, *budget, "--out", run]))
    elif fit["finished"]:
        longer = ["--budget", _budget(3 * fit["budget"])]
        commands.append(("Search on from here", [*repeat, *longer, "--out", run]))
    else:
        commands.append(("Resume", [*repeat, *budget, "--out", run]))
    additions = {}
    task = registry.find(result["task"], result["modality"])
    if not (settings.get("unlabelled") or "--unlabelled" in repeat) and task.takes_unlabelled:
        additions["unlabelled"] = "Learn from rows without labels too"
    if fit["scored_on"] != "test":
        additions["test"] = "Get a score on rows that no choice was made on"
    for name, purpose in additions.items():
        out = ["--out", f"{run if folder.name else 'fit'}-{name}"]
        commands.append((purpose, [*repeat, flag(name), name + ending, *budget, *out]))
    return [(purpose, shlex.join(["torchdrop", *words])) for purpose, words in commands]


def useful_level(coverage: list[Level]) -> Level | None:
    """Return the lowest threshold that halves the error rate and keeps a third of the answers."""
    for level in coverage[1:]:
        enough = level["share"] >= 1 / 3 and level["answered"] >= _FEWEST_ANSWERED
        if enough and 0 < 1 - coverage[0]["accuracy"] >= 2 * (1 - level["accuracy"]):
            return level
    return None


def _data_arguments(result: Stored) -> list[str]:
    """Return the files, the columns and a model that the user named, from the stored settings."""
    settings = result["settings"]
    names = ["test", "unlabelled", "text", "label", "source", "target"]
    if result["fit"]["model_reason"] is None:
        names.append("model")
    words = [_argument(settings["train"])]
    for name in names:
        values = settings.get(name) or []
        for value in values if isinstance(values, list) else [values]:
            words += [flag(name), value]
    return words


def _argument(path: Path | str) -> str:
    """Return a path so that it is not read as a flag."""
    return f"./{path}" if str(path).startswith("-") else str(path)


def _budget(seconds: float) -> str:
    whole = math.ceil(seconds)
    return f"{whole}s" if whole % 60 else f"{whole // 60}m"
