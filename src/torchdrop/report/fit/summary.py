"""The sentences and tables of a fit's report. They are plain text, which each format escapes."""

from __future__ import annotations

from dataclasses import dataclass

from torchdrop.report.fit.reading import Analysis, Fit, LadderStep, Mistake
from torchdrop.report.reading import Stored, known
from torchdrop.report.scale import Scale, scale_of_scores
from torchdrop.report.wording import count

_NOTHING = "(nothing)"

Bar = tuple[float, float, float]
"""An interval's low end, the score, and the high end, in percent of an axis."""


@dataclass(frozen=True)
class TitledTable:
    """A titled table. Its first ``words`` columns hold text, and the others numbers."""

    title: str
    caption: str
    titles: list[str]
    rows: list[list[str]]
    words: int = 1
    bars: list[Bar | None] | None = None


@dataclass(frozen=True)
class Listing:
    """A titled list of the user's rows. Each is a line about the row, then lines of its text."""

    title: str
    caption: str
    entries: list[list[str]]


def headline(result: Stored) -> str:
    """Return the score with its interval."""
    fit: Fit = result["fit"]
    if not known(fit["score"]):
        return f"{result['metric']} is undefined on these rows"
    scale = _scale(result)
    name, unit = ("accuracy", "%") if result["metric"] == "accuracy" else (scale.title, "")
    text = f"{name}: {scale.score(fit['score'])}{unit}"
    return f"{text} (95% interval {_span(fit['interval'], scale)})" if fit["interval"] else text


def caveats(result: Stored) -> list[str]:
    """Say which rows the score is from, and how far to trust it."""
    fit: Fit = result["fit"]
    text = f"Scored on {count(fit['scored_rows'], fit['scored_on'] + ' row')}."
    if fit["scored_on"] != "test" and result.get("frozen_metrics"):
        text += (
            " This is the frozen model's score, as are the tables. The saved model is fine-tuned, "
            "which usually helps, but there was no time to score it. Pass a larger --budget."
        )
    elif fit["optimistic"]:
        text += " It may be a little optimistic, because the model was chosen on the same rows."
    if fit["finished"]:
        return [text]
    return [text, "This fit has not finished. The saved model is an early one."]


def facts(result: Stored) -> dict[str, str]:
    """Return what was trained, on what, and for how long."""
    fit: Fit = result["fit"]
    classes = f", {len(result['labels']):,} labels" if result["labels"] else ""
    found = {
        "Task": f"{result['modality']} {result['task']}{classes}",
        "Data": result["settings"]["train"],
        "Model": ". ".join(filter(None, [result["settings"]["model"], fit["model_reason"]])),
        "Time": (
            f"{fit['seconds']:,.0f} s of a budget of {fit['budget']:,.0f} s, "
            f"{count(fit['trials'], 'trial')}"
        ),
    }
    if known(error := fit["calibration_error"]):
        found["Confidence"] = f"off by {error:.3f} on average (the calibration error)"
        if known(fit["temperature"]):
            found["Confidence"] += f", at a temperature of {fit['temperature']:.3g}"
    return found


def steps(result: Stored) -> TitledTable:
    """Return each step's score, and its gain over the last step that was kept."""
    fit: Fit = result["fit"]
    ladder: list[LadderStep] = result["ladder"]
    scale, best, rows = _scale(result), None, []
    for step in ladder:
        score, final = step["score"], step["name"] == "Final"
        gain = score - best if known(score) and known(best) and not final else None
        rows.append(
            [
                step["name"] + (" (test)" if final and fit["scored_on"] == "test" else ""),
                "kept" if step["kept"] else "not kept" if known(score) else "left out",
                scale.score(score),
                scale.signed(gain),
                _span(step["interval"], scale),
                f"{step['loss']:#.3g}" if known(step["loss"]) else "",
                f"{step['seconds']:,.0f} s" if step["seconds"] else "",
            ]
        )
        if step["kept"]:
            best = score
    caption = f"Steps are scored on the same {count(fit['held_out_rows'], 'held-out row')}."
    if any(known(step["loss"]) for step in ladder):
        caption += " They are compared by their loss, which is steadier than the score."
    if "encoders" in fit and fit["trials"]:
        caption += " The first recipe is kept unless another is clearly better."
    if (reference := fit["reference"]) and known(reference["score"]):
        caption += f" For reference, {reference['name']} scores {scale.score(reference['score'])}."
    titles = ["Step", "Outcome", scale.title, "Change", "95% interval", "Loss", "Time"]
    bars = _bars([(step["score"], step["interval"]) for step in ladder])
    return TitledTable("What each step added", caption, titles, rows, 2, bars)


def encoders(result: Stored) -> TitledTable:
    """Return each encoder's frozen score, where there was more than one to choose from."""
    fit: Fit = result["fit"]
    scores, scale = fit.get("encoders", []), _scale(result)
    rows = [
        [
            each["model"].rpartition("/")[2] + (f", as {how}" if (how := each["read_as"]) else ""),
            scale.score(each["score"]),
            _span(each["interval"], scale),
            f"{each['loss']:#.3g}",
            f"{each['seconds']:,.0f} s",
        ]
        for each in scores
    ]
    held_out = count(scores[0]["rows"] if scores else 0, "held-out row")
    return TitledTable(
        "Frozen encoders",
        f"Each is scored under a linear head on the same {held_out}. They are compared by loss.",
        ["Encoder", scale.title, "95% interval", "Loss", "Time"],
        rows if len(rows) > 1 else [],
        bars=_bars([(each["score"], each["interval"]) for each in scores]),
    )


def details(result: Stored) -> dict[str, str]:
    """Return what each step was, or why it was left out."""
    return {step["name"]: step["detail"] for step in result["ladder"] if step["detail"]}


def confusions(analysis: Analysis) -> TitledTable:
    """Return the commonest pairs of a true label and a wrong answer."""
    rows = [
        [_label(pair["truth"]), _label(pair["predicted"]), f"{pair['count']:,}"]
        for pair in analysis["confusions"]
    ]
    return TitledTable("Commonest confusions", "", ["Labelled", "Predicted", "Times"], rows, 2)


def coverage(analysis: Analysis) -> TitledTable:
    """Return how many answers each threshold keeps, and how many of those are right."""
    levels, percent = analysis["coverage"], Scale("", 100, ".1f")
    rows = [
        [
            f"{level['threshold']:g}",
            f"{level['answered']:,}",
            f"{level['share']:.0%}",
            f"{level['accuracy']:.1%}",
            _span(level["interval"], percent),
        ]
        for level in levels
    ]
    return TitledTable(
        "Answering only when sure",
        "predict --abstain-below gives no answer where its confidence is below a threshold. A row "
        "with several labels or entities is right only if all of them are.",
        ["Threshold", "Answered", "Share", "Right", "95% interval"],
        rows,
        bars=_bars([(level["accuracy"], level["interval"]) for level in levels]),
    )


def mistakes(analysis: Analysis) -> Listing:
    """Return the rows that are worth reading: confident mistakes, or else the largest errors."""
    where = f"Row numbers are those of {analysis['path']}."
    if analysis["worst"]:
        return Listing("Worst rows", where, list(map(_entry, analysis["worst"])))
    entries = list(map(_entry, analysis["mistakes"]))
    return Listing("Confident mistakes, which are often wrong labels", where, entries)


def _entry(mistake: Mistake) -> list[str]:
    row, truth, predicted = f"Row {mistake['row']}", mistake["truth"], mistake["predicted"]
    if mistake["error"] is not None and isinstance(truth, str):  # a text that the model writes
        written = [] if predicted is None else [f"Model: {predicted}"]
        return [row, mistake["input"], f"Reference: {truth}", *written]
    sure = f" (confidence {mistake['confidence']:.2f})" if known(mistake["confidence"]) else ""
    line = f"{row}: labelled {_label(truth)}, predicted {_label(predicted)}{sure}"
    return [line, mistake["input"]]


def _label(value: str | float | None) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return _NOTHING if value is None else str(value)


def _scale(result: Stored) -> Scale:
    return scale_of_scores(result["metric"], [step["score"] for step in result["ladder"]])


def _span(interval: list[float] | None, scale: Scale) -> str:
    return " to ".join(map(scale.score, interval or ()))


def _bars(scores: list[tuple[float | None, list[float] | None]]) -> list[Bar | None]:
    """Place scores and their intervals on one axis that just holds them all."""
    ends = [end for score, interval in scores if known(score) for end in (score, *(interval or ()))]
    start = min(ends, default=0)
    length = max(ends, default=0) - start or 1
    bars: list[Bar | None] = []
    for score, interval in scores:
        if known(score):
            low, high = (100 * (end - start) / length for end in interval or (score, score))
            bars.append((low, 100 * (score - start) / length, high))
        else:
            bars.append(None)
    return bars
