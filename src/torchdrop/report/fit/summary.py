"""The sentences and tables of a fit's report. They are plain text, which each format escapes."""

from __future__ import annotations

from pathlib import PurePath

from torchdrop.data.memory import was_held
from torchdrop.report.fit import metrics
from torchdrop.report.fit.metrics import span
from torchdrop.report.fit.reading import RECOMMENDED_NOVELTY, Fit, LadderStep
from torchdrop.report.fit.tables import TitledTable, bars, thresholds
from torchdrop.report.reading import Stored, known
from torchdrop.report.scale import Scale
from torchdrop.report.wording import count


def title(result: Stored) -> str:
    """Say what the model does, and what it learnt from."""
    columns, labels, train = (
        result["columns"],
        len(result["labels"] or ()),
        result["settings"]["train"],
    )
    rows = "images" if result["modality"] == "image" else "texts"
    does = {
        "classification": f"sorts {rows} into {labels:,} classes",
        "multilabel": f"tags {rows} with any of {labels:,} labels",
        "regression": f"estimates {columns['label']!r} from {rows}",
        "tokens": f"finds {count(labels // 2, 'type')} of entity",
        "translation": f"translates from {columns['inputs'][0]} to {columns['label']}",
    }
    origin = "" if was_held(train) else f", learnt from {PurePath(train).name}"
    return f"A model that {does.get(result['task'], 'reads ' + rows)}{origin}"


def headline(result: Stored) -> str:
    return metrics.headline(result["metric"], result["fit"]["score"], result["fit"]["interval"])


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
    early = (
        [] if fit["finished"] else ["This fit has not finished. The saved model is an early one."]
    )
    return [*metrics.meaning(result["metric"], result["task"], fit["analysis"]), text, *early]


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
    if threshold := fit.get("threshold"):
        found["Labels"] = f"given above a probability of {threshold:g}, chosen on the held-out rows"
    return found


def learning_curve(result: Stored) -> TitledTable:
    """Return the frozen model's score by the number of rows that it learnt from."""
    points = [point for point in result["fit"].get("learning_curve", ()) if known(point["score"])]
    scale, caption = _scale(result), ""
    rows = [[f"{p['rows']:,}", scale.score(p["score"]), span(p["interval"], scale)] for p in points]
    if len(points) > 1:
        caption = (
            "The frozen model, fitted on parts of the rows and scored on the same held-out ones. "
            f"The last doubling changed its score by "
            f"{scale.signed(points[-1]['score'] - points[-2]['score'])}. The next usually brings "
            "less."
        )
    return TitledTable(
        "What more labels would bring",
        caption,
        ["Labelled rows", scale.title, "95% interval"],
        rows if caption else [],
        bars=bars([(point["score"], point["interval"]) for point in points]),
    )


def novelty(result: Stored) -> TitledTable:
    """Return how many of the usual rows each threshold on novelty still answers."""
    caption = (
        "predict --max-novelty gives no answer to a row that is unlike the training rows. These "
        f"held-out rows are all of the usual kind, so they show its cost. {RECOMMENDED_NOVELTY} is "
        "recommended. A lower threshold turns more away, of both kinds."
    )
    return thresholds("Rows about something else", caption, result["fit"].get("novelty", ()))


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
                span(step["interval"], scale),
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
    placed = bars([(step["score"], step["interval"]) for step in ladder])
    return TitledTable("What each step added", caption, titles, rows, 2, placed)


def encoders(result: Stored) -> TitledTable:
    """Return each encoder's frozen score, where there was more than one to choose from."""
    fit: Fit = result["fit"]
    scores, scale = fit.get("encoders", []), _scale(result)
    rows = [
        [
            each["model"].rpartition("/")[2] + (f", as {how}" if (how := each["read_as"]) else ""),
            scale.score(each["score"]),
            span(each["interval"], scale),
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
        bars=bars([(each["score"], each["interval"]) for each in scores]),
    )


def details(result: Stored) -> dict[str, str]:
    """Return what each step was, or why it was left out."""
    return {step["name"]: step["detail"] for step in result["ladder"] if step["detail"]}


def _scale(result: Stored) -> Scale:
    return metrics.scale_for(result["metric"], [step["score"] for step in result["ladder"]])
