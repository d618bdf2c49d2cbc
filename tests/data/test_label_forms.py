"""Labels in the forms that people keep them in give the right task and values, or a stop."""

import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchdrop.data.formats.text import read_text
from torchdrop.errors import TorchdropError
from torchdrop.tasks.registry import find, load_corpus

SETS = [("a",), ("a", "late"), ("b",), ("b", "c"), ("c",), ("c", "late"), ("late",), ("a", "b")] * 3
TEXTS = [f"this, is text {i}" for i in range(len(SETS))]


def read(path, text, **flags):
    path.write_text(text)
    corpus = load_corpus(path, **flags)
    train = corpus.splits["train"]
    return corpus.task, [text for (text,) in train.inputs], train.targets


def table(labels, texts=TEXTS):
    return "text\tlabel\n" + "".join(f"{t}\t{x}\n" for t, x in zip(texts, labels, strict=False))


@pytest.mark.parametrize("name", ["a.txt", "cooking.train", "rows"])
@pytest.mark.parametrize("line", ["{0} {1}", "{0}\t{1}", "{1} {0}", "{0} , {1}"])
def test_fasttexts_lines(tmp_path, name, line):
    def lines(sets):
        words = (" ".join(f"__label__{label}" for label in labels) for labels in sets)
        return "".join(line.format(*pair) + "\n" for pair in zip(words, TEXTS, strict=True))

    assert read(tmp_path / name, lines(SETS)) == ("multilabel", TEXTS, SETS)
    firsts = [labels[0] for labels in SETS]
    assert read(tmp_path / name, lines(zip(firsts))) == ("classification", TEXTS, firsts)


@pytest.mark.parametrize(
    "join",
    [
        *(mark.join for mark in ("|", ";", ",", ", ")),
        *(lambda labels, kind=kind: repr(kind(labels)) for kind in (list, tuple, set)),
        lambda labels: " ".join(f"__label__{label}" for label in labels),
        lambda labels: json.dumps({"choices": labels}) if labels[1:] else labels[0],
    ],
)
def test_several_labels_in_a_cell_need_no_flag(tmp_path, join):
    assert read(tmp_path / "a.tsv", table(map(join, SETS))) == ("multilabel", TEXTS, SETS)


@pytest.mark.parametrize("mark", ["#", " ", "/"])
def test_a_mark_that_may_be_part_of_a_name_is_asked_about(tmp_path, mark):
    path, text = tmp_path / "a.tsv", table(map(mark.join, SETS))
    with pytest.raises(TorchdropError, match=r"row 3: .*--label-separator.*--task classification"):
        read(path, text)
    assert read(path, text, label_separator=mark)[2] == SETS
    assert read(path, text, task="classification")[2] == list(map(mark.join, SETS))


def test_label_studios_full_export_of_choices(tmp_path):
    results = ([{"value": {"choices": list(labels)}}] for labels in SETS)
    tasks = [
        {"data": {"text": t}, "annotations": [{"result": r}]}
        for t, r in zip(TEXTS, results, strict=True)
    ]
    tasks.append({"data": {"text": "not labelled yet"}, "annotations": []})
    assert read(tmp_path / "a.json", json.dumps(tasks)) == ("multilabel", TEXTS, SETS)


def test_lists_of_one_label_are_classes_and_empty_ones_are_asked_about(tmp_path):
    path, firsts = tmp_path / "a.json", [labels[0] for labels in SETS]
    rows = [
        {"text": t, "accept": [x], "answer": "accept", "score": 0.5}
        for t, x in zip(TEXTS, firsts, strict=True)
    ]
    assert read(path, json.dumps(rows)) == ("classification", TEXTS, firsts)
    text = json.dumps([*rows, {"text": "not labelled", "accept": [], "answer": "accept"}])
    with pytest.raises(TorchdropError, match=r"--task classification.*--task multilabel"):
        read(path, text)
    assert read(path, text, task="classification")[2] == firsts
    assert read(path, text, task="multilabel")[2] == [*zip(firsts), ()]


def test_each_question_of_label_studio_is_a_column(tmp_path):
    def task(i):
        answers = {"topic": {"choices": ["ab"[i % 2]]}, "stars": {"rating": i % 3}} if i else {}
        result = [{"from_name": name, "value": value} for name, value in answers.items()]
        return {"data": {"text": TEXTS[i]}, "annotations": [{"result": result}]}

    text = json.dumps(list(map(task, range(5))))
    assert read(tmp_path / "a.json", text, label="topic") == (
        "classification",
        TEXTS[1:5],
        [*"baba"],
    )
    assert read(tmp_path / "a.json", text, label="stars")[2] == [*"1201"]


def test_one_row_for_each_label(tmp_path):
    pairs = [(text, label) for text, labels in zip(TEXTS, SETS, strict=True) for label in labels]
    texts, labels = zip(*pairs, strict=True)
    for flags in ({}, {"task": "multilabel"}):
        assert read(tmp_path / "a.tsv", table(labels, texts), **flags) == (
            "multilabel",
            TEXTS,
            SETS,
        )


def test_rows_that_may_be_different_opinions_are_asked_about(tmp_path):
    path, text = tmp_path / "a.tsv", table("ab" * 12 + "bab", TEXTS + TEXTS[:3])
    with pytest.raises(
        TorchdropError, match=r"rows 2, 26.*--task multilabel.*--task classification"
    ):
        read(path, text)
    assert len(read(path, text, task="classification")[2]) == 27
    assert read(path, table("ab" * 24 + "bab", TEXTS * 3))[0] == "classification"


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(8, 400), st.integers(2, 3), st.booleans(), st.integers(0, 99))
def test_class_ids_joined_by_commas_are_never_a_regression(
    tmp_path_factory, classes, most, is_sorted, seed
):
    draw = random.Random(seed)
    ids = [draw.sample(range(classes), most if i % 5 == 0 else 1) for i in range(100)]
    cells = [",".join(map(str, sorted(row) if is_sorted else row)) for row in ids]
    text = table(cells, [f"text number {i}" for i in range(100)])
    try:
        task, _, targets = read(tmp_path_factory.mktemp("ids") / "a.tsv", text)
    except TorchdropError as error:
        assert "--task multilabel" in str(error)
    else:
        assert task == "multilabel"
        assert [set(map(int, row)) for row in targets] == list(map(set, ids))


def test_a_few_joined_ids_are_asked_about_and_vectors_in_cells_are_read(tmp_path):
    with pytest.raises(TorchdropError, match=r"'1,2' .*--task multilabel or --task regression"):
        read(tmp_path / "a.tsv", table(["1", "2", "3", "1,2", "2,3"]))
    assert read(tmp_path / "a.tsv", table(["[0, 1, 1]", "[1, 0, 0]"]))[2] == [("1", "2"), ("0",)]


@pytest.mark.parametrize("numbers", [[1, 1.5, 2, 2.5, 3, 4.5, 5], [0.2, 3.8, 4.4, 2, 1.75, 0.05]])
def test_decimal_commas_stay_numbers(tmp_path, numbers):
    cells = [str(number).replace(".", ",") for number in numbers]
    assert read(tmp_path / "a.tsv", table(cells))[::2] == ("regression", numbers)


def test_spellings_of_one_label_are_one_class_unless_read_as_written(tmp_path):
    labels = ["not spam", "Spam", "not spam", "spam.", "Not_Spam", "Spam", "A", "A-"]
    merged = ["not spam", "Spam"] * 3 + ["A", "A-"]
    assert read(tmp_path / "a.tsv", table(labels))[2] == merged
    assert read(tmp_path / "a.tsv", table(labels), as_written=True)[2] == labels


@pytest.mark.parametrize(
    "split",
    [
        "un@@ usual wor@@ ds .",
        "▁un usual ▁wor ds ▁.",
        "un ##usual wor ##ds .",
        "un\uffed usual wor \uffedds .",
        "un usual \u0120wor ds \u0120.",
        "un usual</w> wor ds</w> .</w>",
    ],
)
def test_subwords_are_joined_for_training_scoring_and_predicting(tmp_path, split):
    for language in ("de", "en"):
        (tmp_path / f"a.{language}").write_text(f"{split}\n" * 3)
    train = load_corpus(tmp_path / "a", languages=("de", "en")).splits["train"]
    assert (train.inputs, train.targets) == ([("unusual words .",)] * 3, ["unusual words ."] * 3)
    assert find("translation", "text").arrange_inputs(None, {0: (split,)}, []) == {
        0: ("unusual words .",)
    }


def test_text_with_many_control_characters_is_text(tmp_path):
    text = "text,label\n" + "\x1b[31mERROR\x1b[0m job\x07 failed,a\n" * 40
    (tmp_path / "a.csv").write_text(text)
    assert read_text(tmp_path / "a.csv", []) == text
