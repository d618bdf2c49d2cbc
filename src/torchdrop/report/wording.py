"""The sentences around the table. They are plain text, which each format escapes."""

from __future__ import annotations

from torchdrop.report.columns import CHOSEN, TextColumn, percent
from torchdrop.report.reading import Results, featured, known

_SPLITS = {"test": "on the test split", "eval": "on the eval split", "folds": "cross-validated"}
_MEANINGS = {
    "cost": "Cost is training time relative to the baseline.",
    "eval_mean": "Eval is the score on the eval split.",
    "published": "Published is the paper's figure.",
    "calibration_error": "ECE is the expected calibration error, from 0 to 1.",
    "shift": "Shift is the RMS of the mean sub-model logits minus the dense logits.",
}
_MOST_ADVISED = 10
_MOST_NAMED = 4


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def headline(comparison: Results) -> str:
    """Say which metric the scores are, and which rows and seeds they come from."""
    text = comparison["metric"]
    if comparison["split"] is not None:
        text += f" {_SPLITS[comparison['split']]}"
    if comparison["rows"] is not None:
        text += f" ({count(comparison['rows'], 'row')})"
    direction = "lower" if comparison["lower_is_better"] else "higher"
    return f"{text}, {count(len(comparison['seeds']), 'seed')}; {direction} is better."


def legend(comparison: Results, columns: list[TextColumn]) -> str:
    """Explain the columns that are shown."""
    arms, keys = comparison["arms"], [column.key for column in columns]
    sentences = []
    if "mean" in keys and any(known(arm["std"]) for arm in arms):
        sentences.append("Scores are the mean ± standard deviation over seeds.")
    if "mean" in keys and any(0 < sum(map(known, a["scores"])) < len(a["scores"]) for a in arms):
        sentences.append("n counts the seeds where some are missing.")
    if "difference" in keys:
        sentences.append("Differences are from the baseline, paired by seed.")
        sentences.append(about_intervals(comparison, "interval" in keys))
    sentences += [_MEANINGS[key] for key in keys if key in _MEANINGS]
    if any(arm["chosen"] for arm in arms):
        sentences.append(f"{CHOSEN} marks the setting chosen from its sweep.")
    return " ".join(sentences)


def about_intervals(comparison: Results, present: bool) -> str:
    if not present:
        return "There are too few seeds for an interval."
    sources = " and ".join(comparison["allows_for"])
    level = percent(comparison["confidence"])
    if comparison["comparisons"] > 1:
        level = f"jointly at {level} (Bonferroni, {comparison['comparisons']} comparisons)"
    else:
        level = f"at {level}"
    return f"Intervals allow for the choice of {sources}, and hold {level}. {_rule(comparison)}"


def _rule(comparison: Results) -> str:
    if comparison.get("rule", "own") == "own":
        return "Rule: each arm's own variance between seeds."
    baseline, *others = comparison["arms"]
    judged = [arm for arm in others if arm["interval"] and arm["scores"] != baseline["scores"]]
    alone = [arm["method"] for arm in judged if not arm.get("pooled")]
    if len(alone) == len(judged):
        return (
            "Rule: pooled variance, but each arm had to use its own, as there are too few arms or "
            "seeds or the baseline is the noisiest."
        )
    named = ", ".join(alone) if len(alone) <= _MOST_NAMED else count(len(alone), "arm")
    exceptions = f", but own variance for {named}" if alone else ""
    return f"Rule: variance between seeds pooled across arms{exceptions}."


def about_best(comparison: Results) -> str:
    """Give the score of the one run that is kept, since the table has means."""
    best = comparison.get("best")
    if best is None or not known(best["score"]):
        return ""
    fold = "" if best["fold"] is None else f", fold {best['fold']}"
    return (
        f"Its median run, which best/ holds if models were kept, is seed {best['seed']}{fold}: "
        f"{comparison['metric']} {best['score']:.4g} on {count(best['rows'], 'row')}."
    )


def failures(comparison: Results) -> list[str]:
    """Return one line per distinct error, since one cause often fails many runs."""
    by_error: dict[str, dict[str, list[str]]] = {}
    for failure in comparison["failures"]:
        seeds = by_error.setdefault(failure["error"], {}).setdefault(failure["method"], [])
        seeds.append(str(failure["seed"]))
    lines = []
    for error, methods in by_error.items():
        runs = [
            f"{method} ({'seeds' if len(seeds) > 1 else 'seed'} {', '.join(seeds)})"
            for method, seeds in methods.items()
        ]
        lines.append(f"{', '.join(runs)}: {error}")
    return lines


def advice(comparison: Results, brief: bool) -> list[str]:
    """Say what would settle the unclear arms, with one line per distinct piece of advice."""
    unclear = [arm for arm in comparison["arms"] if arm["verdict"] == "unclear" and arm["advice"]]
    shown = unclear
    if brief and len({arm["advice"] for arm in unclear}) > _MOST_ADVISED:
        shown = [arm for arm in featured(comparison) if arm in unclear] or unclear
        shown = shown[:_MOST_ADVISED]
    by_advice: dict[str, list[str]] = {}
    for arm in shown:
        by_advice.setdefault(str(arm["advice"]), []).append(arm["method"])
    lines = []
    for text, methods in by_advice.items():
        names = ", ".join(methods)
        if brief and len(methods) > _MOST_NAMED:
            names = f"{', '.join(methods[:2])} and {len(methods) - 2} more"
        lines.append(f"{names}: {text}")
    if len(shown) < len(unclear):
        lines.append(f"report.html has the advice for {len(unclear) - len(shown)} more.")
    return lines
