import json
import shlex
import unicodedata
from pathlib import Path

import pytest

from tests.report.examples import AWKWARD
from tests.report.test_escaping import Parsed
from torchdrop.cli import main
from torchdrop.report import fit_as_text, layout, write_fit_page
from torchdrop.report.escaping import plain
from torchdrop.report.fit import summary
from torchdrop.report.fit.commands import next_commands, useful_level


def step(name, score, kept, detail="as it was"):
    interval = score and [score - 0.08, score + 0.05]
    timed = {"seconds": 12.0 if score else 0.0, "loss": score and 1.2 - score}
    return dict(name=name, score=score, interval=interval, kept=kept, detail=detail, **timed)


def level(threshold, answered, accuracy):
    counts = {"answered": answered, "share": answered / 60}
    return dict(threshold=threshold, accuracy=accuracy, interval=[accuracy - 0.1, 1], **counts)


def fitted(text="billing", **changes):
    """The result of a fit, with ``text`` wherever a user's text can be."""
    mistake = {"row": 41, "input": text, "truth": text, "predicted": None, "confidence": 0.97}
    analysis = {
        "path": text,
        "classes": [{"label": text, "precision": None, "recall": 0, "f1": 0, "rows": 3}] * 30,
        "counted": "rows",
        "confusions": [{"truth": text, "predicted": text, "count": 2}],
        "mistakes": [{**mistake, "error": None}],
        "worst": [],
        "coverage": [level(0, 60, 0.85), level(0.5, 55, 0.9), level(0.7, 48, 0.96)],
    }
    fit = {
        **{"finished": True, "budget": 300, "seconds": 281.5, "trials": 7, "notes": [text]},
        **{"score": 0.85, "interval": [0.77, 0.9], "optimistic": True, "model_reason": text},
        **{"scored_on": "held-out", "scored_rows": 60, "held_out_rows": 60},
        **{"temperature": 0.8, "calibration_error": 0.04, "analysis": analysis},
        "reference": {"name": "TF-IDF", "score": 0.7},
    }
    return {
        **{"format": 1, "method": "default", "files": [], "versions": {"torch": "2"}},
        **{"task": "classification", "modality": "text", "metric": "accuracy"},
        "labels": [text, "other"],
        "columns": {"inputs": [text], "label": text},
        "settings": {"train": text, "model": text, "text": [], "label": text, "test": None},
        "ladder": [
            step("Frozen", 0.8, True, text),
            step("Fine-tuned", 0.78, False),
            step("Regularised", 0.85, True),
            step("Unlabelled", None, False, "No --unlabelled was given."),
            step("Final", 0.85, True),
        ],
        "fit": fit | changes,
    }


def commands(result, folder="out"):
    return [shlex.split(command)[1:] for _, command in next_commands(result, Path(folder))]


def test_the_terminal_and_the_page_say_the_same(tmp_path):
    result = fitted()
    printed = fit_as_text(result, tmp_path)
    for shown in printed, Parsed(write_fit_page(result, tmp_path).read_text("utf-8")).text:
        for part in (
            "Accuracy: 85.0% of rows get the right answer (95% interval 77.0 to 90.0)",
            "a little optimistic",
            "TF-IDF scores 70.0.",
            "No --unlabelled was given.",
            "Row 41: labelled billing, predicted (nothing) (confidence 0.97)",
            "--abstain-below 0.7",
        ):
            assert part in " ".join(shown.split())
    assert "8 here, 30 in report.html" in printed


def test_a_step_is_measured_against_the_last_that_was_kept():
    rows = summary.steps(fitted(scored_on="test")).rows
    assert [(row[0], row[1], row[3]) for row in rows] == [
        ("Frozen", "kept", ""),
        ("Fine-tuned", "not kept", "-2.0"),
        ("Regularised", "kept", "+5.0"),
        ("Unlabelled", "left out", ""),
        ("Final (test)", "kept", ""),
    ]


def test_commands_are_quoted_and_ask_only_for_what_was_not_used():
    data = ["fit", "it's $HOME.csv", "--label", "it's $HOME.csv"]
    result = fitted(data[1])
    assert commands(result, "-a b")[0] == ["predict", "./-a b", "new.csv"]
    assert commands(result)[4:] == [
        [*data, "--budget", "15m", "--out", "out"],
        [*data, "--unlabelled", "unlabelled.csv", "--budget", "5m", "--out", "out-unlabelled"],
        [*data, "--test", "test.csv", "--budget", "5m", "--out", "out-test"],
    ]

    given = ["a.csv", "--test", "b.csv", "--unlabelled", "c.csv", "--lr", "1e-4"]
    result = fitted(arguments=given, scored_on="test", optimistic=False, finished=False, budget=90)
    result["settings"]["unlabelled"] = "c.csv"
    assert commands(result)[4:] == [["fit", *given, "--budget", "90s", "--out", "out"]]
    printed = fit_as_text(result, Path("out"))
    assert "has not finished" in printed and "optimistic" not in printed


@pytest.mark.parametrize(
    "levels",
    [
        [],
        [level(0, 60, 1), level(0.9, 50, 1)],
        [level(0, 60, 0.8), level(0.9, 50, 0.85)],
        [level(0, 60, 0.8), {**level(0.9, 25, 1), "share": 0.2}],
    ],
)
def test_abstaining_is_not_suggested_where_it_gains_little_or_answers_few(levels):
    assert useful_level(levels) is None


@pytest.mark.parametrize("text", AWKWARD)
def test_users_text_stays_text(text, tmp_path):
    shown, harmless = (
        Parsed(write_fit_page(fitted(words), Path(words), tmp_path).read_text("utf-8"))
        for words in (text, "word")
    )
    assert shown.tags == harmless.tags
    assert f"labelled {plain(text)}," in shown.text
    printed = fit_as_text(fitted(text), Path(text)).replace("\n", "")
    assert not {"Cc", "Cs"} & set(map(unicodedata.category, printed))


def test_numbers_show_their_worst_rows_and_no_empty_section():
    result = fitted(calibration_error=None, reference=None, score=1234.56, interval=None)
    result.update(task="regression", metric="rmse", labels=None)
    result["ladder"] = [step("Frozen", 1234.56, True)]
    worst = {
        "row": 3,
        "input": "a " * 200,
        "truth": 25000.0,
        "predicted": 1.23456,
        "confidence": None,
    }
    empty = {name: [] for name in ("classes", "confusions", "mistakes", "coverage")}
    result["fit"]["analysis"].update(empty, worst=[{**worst, "error": 9.0}])
    printed = fit_as_text(result, Path("out"))

    assert "Root mean squared error: 1235\n" in printed
    assert "Worst rows:\n  Row 3: labelled 25,000, predicted 1.235\n" in printed
    assert not any(
        word in printed for word in ("Classes", "confusions", "abstain", "without labels")
    )
    assert layout.width_of(printed) <= layout.WIDTH


def test_the_report_command_redraws_a_fit(tmp_path, capsys):
    run, elsewhere = tmp_path / "run", tmp_path / "elsewhere"
    (run / "runs").mkdir(parents=True)
    (run / "result.json").write_text(json.dumps(fitted()))

    assert main(["report", str(run)]) == 0
    assert fit_as_text(fitted(), run) in capsys.readouterr().out
    assert main(["report", str(run / "result.json"), "--out", str(elsewhere)]) == 0
    assert (elsewhere / "report.html").read_bytes() == (run / "report.html").read_bytes()

    (run / "report.html").write_text("mine")
    assert main(["report", str(run)]) != 0
    assert (run / "report.html").read_text() == "mine"


def test_the_page_answers_how_good_then_where_it_fails_then_what_to_do(tmp_path):
    curve = [
        {"rows": n, "score": s, "interval": [s - 0.1, s + 0.1]} for n, s in ((24, 0.7), (48, 0.8))
    ]
    result = fitted(
        "tickets.csv", learning_curve=curve, novelty=[level(1, 60, 0.85), level(0.95, 57, 0.9)]
    )
    result["metric"] = "f1_macro"
    result["fit"]["analysis"]["matrix"] = {"labels": ["<b>", "other"], "counts": [[27, 3], [6, 24]]}
    page = Parsed(write_fit_page(result, tmp_path).read_text("utf-8"))
    text = " ".join(page.text.split())
    parts = [
        "A model that sorts texts into 2 classes, learnt from tickets.csv",
        "How good is it?",
        "Macro F1: 85.0 out of 100",
        "Each class counts the same",
        "Where does it fail?",
        "1. <b> 27 3",
        "What to do next",
        "95% of the usual rows are still answered",
        "--max-novelty 0.95",
        "The last doubling changed its score by +10.0",
        "How was it made?",
    ]
    places = [text.index(part) for part in parts]
    assert places == sorted(places)
