"""The commands that a user may want to run after ``fit``."""

from __future__ import annotations

import math
import shlex
from pathlib import Path

from torchdrop.data.memory import was_held
from torchdrop.report.fit.reading import RECOMMENDED_NOVELTY, Fit, Level
from torchdrop.report.reading import Stored
from torchdrop.settings import flag
from torchdrop.tasks import registry

_FEWEST_ANSWERED = 20


def next_commands(result: Stored, folder: Path | None) -> list[tuple[str, str]]:
    """Return each suggestion, with its command quoted for a POSIX shell, or else in Python."""
    fit: Fit = result["fit"]
    settings = result["settings"]
    if folder is None or was_held(settings["train"]):
        return _in_python(result, folder)
    run, ending = _argument(folder), "_images" if result["modality"] == "image" else ".csv"
    predict = ["predict", run, f"new{ending}"]
    repeat = ["fit", *(fit.get("arguments") or _data_arguments(result))]
    budget = ["--budget", _budget(fit["budget"])]
    commands = [("Use the model on new rows", predict)]
    for purpose, name, threshold in _thresholds(fit):
        commands.append((purpose, [*predict, flag(name), f"{threshold:g}"]))
    if result["task"] != "translation":
        review = ["review", run, "--out", "review.xlsx"]
        commands.append(("Check the labels, the most doubtful first", review))
        more = ["--unlabelled", f"unlabelled{ending}", "--count", "50", "--out", "next.xlsx"]
        commands.append(("Choose the rows to label next", ["review", run, *more]))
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


def refit_command(result: Stored, folder: Path, train: Path, columns: dict[str, list[str]]) -> str:
    """Return the command that fits as a run did, on another file and into another folder.

    ``columns`` has the values of ``--text`` and ``--label``, which more columns leave unclear.
    """
    given = list(result.get("fit", {}).get("arguments") or _data_arguments(result))
    for name, values in (columns | {"task": [result["task"]]}).items():
        if flag(name) not in given:
            given += [word for value in values for word in (flag(name), value)]
    budget = ["--budget", _budget(result["fit"]["budget"])] if "fit" in result else []
    out = f"{_argument(folder) if folder.name else 'fit'}-reviewed"
    return shlex.join(["torchdrop", "fit", _argument(train), *given[1:], *budget, "--out", out])


def _thresholds(fit: Fit) -> list[tuple[str, str, float]]:
    """Return each threshold that is recommended: what it does and costs, its name and its value."""
    found = []
    if level := useful_level(fit["analysis"]["coverage"]):
        cost = f"here {level['share']:.0%} answered, {level['accuracy']:.1%} of them right"
        found.append((f"Answer only when sure ({cost})", "abstain_below", level["threshold"]))
    for level in fit.get("novelty", ()):
        if level["threshold"] == RECOMMENDED_NOVELTY:
            cost = f"{level['share']:.0%} of the usual rows are still answered"
            purpose = f"Give no answer to a row about something else ({cost})"
            found.append((purpose, "max_novelty", level["threshold"]))
    return found


def _in_python(result: Stored, folder: Path | None) -> list[tuple[str, str]]:
    tests = {
        "abstain_below": "model.predict_proba(new).max(1) >= {:g}",
        "max_novelty": "model.novelty(new) <= {:g}",
    }
    lines = [("Load it", f"model = td.load({str(folder)!r})")] if folder else []
    lines.append(("Use the model on new rows", "model.predict(new)"))
    for purpose, name, threshold in _thresholds(result["fit"]):
        if name == "max_novelty" or result["task"] == "classification":
            lines.append((purpose, f"answered = {tests[name].format(threshold)}"))
    return lines if folder else [*lines, ("Keep it", "model.save('runs/model')")]


def useful_level(coverage: list[Level]) -> Level | None:
    """Return the lowest threshold that halves the error rate and keeps a third of the answers."""
    errors = [1 - (level["accuracy"] or 0) for level in coverage]
    for level, error in zip(coverage[1:], errors[1:], strict=True):
        enough = level["share"] >= 1 / 3 and level["answered"] >= _FEWEST_ANSWERED
        if enough and 0 < errors[0] >= 2 * error:
            return level
    return None


def _data_arguments(result: Stored) -> list[str]:
    """Return the files, the columns and a model that the user named, from the stored settings."""
    settings = result["settings"]
    names = ["test", "unlabelled", "text", "label", "source", "target"]
    if result.get("fit", {}).get("model_reason") is None:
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
