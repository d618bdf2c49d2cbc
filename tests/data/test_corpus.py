import pytest

from torchdrop.errors import TorchdropError
from torchdrop.tasks.registry import load_corpus


@pytest.fixture
def load(tmp_path):
    def load(*contents, **options):
        paths = [tmp_path / f"{name}.csv" for name in ("train", "eval")[: len(contents)]]
        for path, content in zip(paths, contents, strict=True):
            path.write_text(content, "utf-8")
        return load_corpus(*paths, **options)

    return load


def labelled(*labels, name="label"):
    return f"text;{name}\n" + "".join(f"row {i};{label}\n" for i, label in enumerate(labels))


def test_columns_with_unknown_names_are_told_by_their_content(load):
    corpus = load("id,Mood,Message\n1,up,what a fine day\n2,down,it rains all day\n")
    assert (corpus.input_columns, corpus.label_column) == (["Message"], "Mood")


def test_an_unclear_label_asks_for_the_flag_and_lists_the_columns(load):
    content = "text,team,mood\na,x,up\nb,y,down\n"
    with pytest.raises(TorchdropError, match=r"--label.*0 'text', 1 'team', 2 'mood'"):
        load(content)
    assert load(content, label="2").label_column == load(content, label="MOOD").label_column


def test_eval_columns_are_matched_by_name(load):
    corpus = load(labelled("a", "b"), "Label,Text\nb,other\n")
    assert (corpus.splits["eval"].inputs, corpus.splits["eval"].targets) == ([("other",)], ["b"])


def test_a_label_seen_only_in_eval_is_reported_and_kept(load):
    corpus = load(labelled("a", "c"), labelled("c", "b"))
    assert corpus.classes == ["a", "b", "c"]
    assert "'b'" in corpus.notes[0]


def test_whole_numbers_are_one_class_however_they_are_written(load):
    corpus = load(labelled("10.0", "2.0"), labelled("2", "10"))
    assert (corpus.task, corpus.classes) == ("classification", ["2", "10"])


def test_rows_without_a_label_are_counted_and_skipped(load):
    corpus = load(labelled("a", "", "b"))
    assert corpus.splits["train"].targets == ["a", "b"]
    assert "1 row(s) with an empty input or label (row 3)" in corpus.notes[0]


@pytest.mark.parametrize(
    "cells",
    [
        ("0.5", "1234.5"),
        ("0,5", "1234,5"),
        ("0,500", "1.234,5"),
        (".5", "1,234.5"),
        ("5e-1", "1 234.5"),
    ],
)
def test_numbers_read_the_same_in_any_locale(load, cells):
    corpus = load(labelled(*cells))
    assert (corpus.task, corpus.splits["train"].targets) == ("regression", [0.5, 1234.5])


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ([labelled("1,234", "2,500")], r"train.csv, row 2: '1,234' could mean 1.234 or 1234"),
        ([labelled("0.5", "1,5")], r"row 3: '1,5' has a decimal comma"),
        ([labelled("0.5", "1.5", "n/a")], r"row 4: the label 'n/a' is not a number"),
        ([labelled(*range(30), name="age")], "--task classification or --task regression"),
        ([labelled("a", "a")], "two classes"),
        ([labelled("", "")], "'label' .* is empty in every row"),
        ([labelled("a", "b"), labelled("0", "1")], "shares no label"),
        (["text,label\na,x\nb\nc,y\n"], "row 3: it ends after 1 of 2 fields"),
    ],
)
def test_what_is_ambiguous_is_refused(load, contents, message):
    with pytest.raises(TorchdropError, match=message):
        load(*contents)


def test_the_limit_shrinks_only_the_training_set(load):
    corpus = load(labelled(*"ab" * 20))
    whole, limited = corpus.divide(None, seed=1), corpus.divide(6, seed=1)
    assert limited.splits["eval"] == whole.splits["eval"]
    assert sorted(limited.splits["train"].targets) == list("aaabbb")
    assert corpus.divide(None, seed=2).splits["eval"] != whole.splits["eval"]


def test_rows_in_both_train_and_eval_are_counted(load):
    corpus = load(labelled("a", "b"), "text;label\nnew;a\nrow 1;a\n").divide(None, 0)
    assert corpus.notes[0].startswith("1 of the 2 eval rows")
    assert "eval.csv, row 3" in corpus.notes[0]


def test_more_classes_than_the_limit_are_refused(load):
    with pytest.raises(TorchdropError, match="100,001 different labels, and the limit is 100,000"):
        load(labelled(*range(100_001)), task="classification")


def tickets(header, *makers, rows=24):
    """A file with a column for each function of the row's number."""
    lines = (",".join(str(make(i)) for make in makers) for i in range(rows))
    return "\n".join([header, *lines]) + "\n"


def message(i):
    return f"my card number {i} is lost"


def team(i):
    return ("billing", "cards", "fraud")[i % 3]


@pytest.mark.parametrize("rows", [6, 24])
@pytest.mark.parametrize("text", [message, "card lost{}".format])
@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("ticket_id", str),
        ("ticket_id", "T-{:04}".format),
        ("TicketID", lambda i: chr(97 + i) * 3),
        ("sender", "user{}@example.com".format),
        ("opened", lambda i: f"2024-05-0{1 + i // 8}"),
    ],
)
def test_an_id_or_a_date_is_neither_the_text_nor_the_label(load, name, make, text, rows):
    corpus = load(tickets(f"{name},message,team", make, text, team, rows=rows))
    assert (corpus.input_columns, corpus.label_column) == (["message"], "team")


@pytest.mark.parametrize("other", [lambda i: ("low", "high")[i % 2], lambda i: i / 7])
def test_two_columns_that_could_be_the_label_are_asked_about(load, other):
    content = tickets("ticket_id,message,team,urgency", "T-{}".format, message, team, other)
    with pytest.raises(TorchdropError, match="pass --label"):
        load(content)


def test_a_column_with_one_value_is_not_the_label(load):
    content = tickets("ticket_id,message,team,remarks", str, message, team, lambda i: "checked")
    assert load(content).label_column == "team"


def test_a_class_with_one_row_is_noted_and_trained_on(load):
    corpus = load(labelled(*"ab" * 5, "rare")).divide(None, 0)
    assert "1 of the 3 classes have only one row, such as 'rare' (row 12)" in corpus.notes[0]
    assert "rare" in corpus.splits["train"].targets
