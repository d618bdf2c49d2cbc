"""Says in plain words what a score is."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from torchdrop.report.fit.reading import Analysis
from torchdrop.report.reading import known
from torchdrop.report.scale import Scale, scale_of_scores

_F1 = "F1 falls with each label that is missed, and with each that is wrongly given."
_CORRELATION = "It is 1 for perfect answers, and 0 for guesses."
_ERROR = "It is in the labels' units, and lower is better."
_OVERLAP = "It measures how far a translation's {} match those of the reference."
# For each metric: its name, what follows its score, and what it means.
_WORDS = {
    "accuracy": ("Accuracy", "% of rows get the right answer", ""),
    "f1": ("F1", " out of 100", _F1),
    "f1_macro": ("Macro F1", " out of 100", f"{_F1} Each class counts the same, however rare."),
    "f1_micro": ("Micro F1", " out of 100", f"{_F1} Common classes count for more."),
    "precision": ("Precision", "% of the entities that it finds are right", ""),
    "recall": ("Recall", "% of the entities are found", ""),
    "matthews": ("Matthews correlation", "", _CORRELATION),
    "pearson": ("Pearson correlation", "", _CORRELATION),
    "spearman": ("Rank correlation", "", _CORRELATION),
    "rmse": ("Root mean squared error", "", _ERROR),
    "mae": ("Mean absolute error", "", _ERROR),
    "bleu": ("BLEU", " out of 100", _OVERLAP.format("phrases")),
    "chrf": ("chrF", " out of 100", _OVERLAP.format("runs of characters")),
}


def scale_for(metric: str, scores: Sequence[float | None]) -> Scale:
    """Return how these scores of a metric are shown, under its plain name."""
    scale = scale_of_scores(metric, scores)
    name, unit, meaning = _WORDS.get(metric, (scale.title, "", ""))
    if meaning == _CORRELATION:
        return Scale(name, 1, ".3f")
    return replace(scale, title=name, form=".1f" if unit else scale.form)


def span(interval: Sequence[float] | None, scale: Scale) -> str:
    return " to ".join(map(scale.score, interval or ()))


def headline(metric: str, score: float | None, interval: Sequence[float] | None) -> str:
    """Return a score with its name and its interval."""
    scale = scale_for(metric, [score])
    if not known(score):
        return f"{scale.title} is undefined on these rows"
    text = f"{scale.title}: {scale.score(score)}{_WORDS[metric][1] if metric in _WORDS else ''}"
    return f"{text} (95% interval {span(interval, scale)})" if interval else text


def meaning(metric: str, task: str, analysis: Analysis) -> list[str]:
    """Say what a metric measures, and how an answer that ignores the input would do."""
    sentences = [_WORDS[metric][2]] if metric in _WORDS else []
    if task == "classification" and analysis["coverage"]:
        every = analysis["coverage"][0]
        commonest = max(analysis["classes"], key=lambda scores: scores["rows"])
        if metric != "accuracy":
            sentences.append(f"{every['accuracy']:.1%} of rows get the right answer.")
        share = commonest["rows"] / every["answered"]
        sentences.append(f"Always answering {commonest['label']!r} would get {share:.1%} right.")
    return [text] if (text := " ".join(filter(None, sentences))) else []
