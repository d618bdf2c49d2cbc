import json
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import precision_recall_fscore_support

from torchdrop.data.corpus import Corpus
from torchdrop.data.examples import Examples
from torchdrop.report.fit.analysis import analyse


def analysed(task, targets, answers, classes=None, inputs=None, modality="text"):
    """Row i of the split is row 2i + 2 of its file."""
    rows = range(len(targets))
    inputs = inputs or [(f"text {i}",) for i in rows]
    examples = Examples(Path("mine.csv"), inputs, targets, [2 * i + 2 for i in rows])
    corpus = Corpus({"train": examples}, task, modality, ["text"], "label", classes, [])
    found = analyse(corpus, examples, {name: np.array(v) for name, v in answers.items()})
    return json.loads(json.dumps(found, allow_nan=False))


def test_classes_give_confusions_confident_mistakes_and_coverage():
    answers = {
        "truth": [0, 0, 0, 1, 1, 2],
        "predicted": [0, 1, 1, 1, 1, 0],
        "confidence": np.float32([0.97, 0.4, 0.65, 0.85, 0.85, 0.92]),
    }
    found = analysed("classification", list("aaabbc"), answers, list("abc"))

    assert [(c["label"], c["precision"], c["recall"]) for c in found["classes"]] == [
        ("c", None, 0),
        ("a", 1 / 2, 1 / 3),
        ("b", 1 / 2, 1),
    ]
    assert found["confusions"] == [
        {"truth": "a", "predicted": "b", "count": 2},
        {"truth": "c", "predicted": "a", "count": 1},
    ]
    assert [(m["row"], m["input"]) for m in found["mistakes"]] == [(12, "text 5"), (6, "text 2")]
    assert [(c["threshold"], c["answered"], c["accuracy"]) for c in found["coverage"]] == [
        (0, 6, 3 / 6),
        (0.5, 5, 3 / 5),
        (0.7, 4, 3 / 4),
        (0.9, 2, 1 / 2),
        (0.95, 1, 1),
    ]
    assert found["worst"] == []


def test_many_long_rows_give_a_small_analysis_that_agrees_with_scikit_learn():
    random = np.random.default_rng(0)
    truth, predicted = random.integers(30, size=(2, 3000))
    names = [f"class {i:02}" for i in range(30)]
    answers = {"truth": truth, "predicted": predicted, "confidence": random.random(3000)}
    targets, inputs = [names[i] for i in truth], [("long " * 1000,)] * 3000
    found = analysed("classification", targets, answers, names, inputs)

    ours = sorted(found["classes"], key=lambda row: row["label"])
    theirs = precision_recall_fscore_support(truth, predicted)
    for name, column in zip(("precision", "recall", "f1", "rows"), theirs, strict=True):
        assert [row[name] for row in ours] == pytest.approx(column)
    assert len(json.dumps(found)) < 20_000


def test_several_labels_are_missed_or_spurious_and_whole_rows_abstain():
    chances = np.array([[0.9, 0.02], [0.75, 0.9], [0.01, 0.01]])
    truth = [[True, True], [False, True], [False, False]]
    answers = {"truth": truth, "predicted": chances > 0.5, "confidence": chances}
    found = analysed("multilabel", [("a", "b"), ("b",), ()], answers, ["a", "b"])

    assert [(m["row"], m["truth"], m["predicted"], m["confidence"]) for m in found["mistakes"]] == [
        (2, "b", None, pytest.approx(0.98)),
        (4, None, "a", 0.75),
    ]
    # The rows' confidences are 0.882, 0.675 and 0.980, and only the last row is right.
    assert [(c["threshold"], c["answered"], c["accuracy"]) for c in found["coverage"]] == [
        (0, 3, 1 / 3),
        (0.7, 2, 1 / 2),
        (0.9, 1, 1),
    ]


def test_numbers_give_the_worst_rows_and_images_are_named_by_their_file():
    answers = {"truth": [1.0, 2.0, 3.0], "predicted": [1.5, 2.0, -1.0]}
    images = [(Path("photos/all") / f"{i}.png",) for i in range(3)]
    found = analysed("regression", answers["truth"], answers, inputs=images, modality="image")

    assert [(m["input"], m["error"]) for m in found["worst"]] == [
        ("all/2.png", 4),
        ("all/0.png", 0.5),
    ]
    assert not any(found[name] for name in ("classes", "confusions", "mistakes", "coverage"))


def test_translations_give_the_worst_rows():
    pytest.importorskip("sacrebleu")
    from torchdrop.tasks.translation.bleu import NgramCounter

    references, written = ["ein roter Hund"] * 3, ["ein roter Hund", "ein Hund", "xyz"]
    answers = {**NgramCounter("de", None).count(written, references), "predicted": written}
    found = analysed("translation", references, answers)

    assert [(m["row"], m["predicted"]) for m in found["worst"]] == [(6, "xyz"), (4, "ein Hund")]
    assert found["classes"] == []
