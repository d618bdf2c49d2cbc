import pytest

from torchdrop.data.unlabelled import read_unlabelled
from torchdrop.errors import TorchdropError


def texts(tmp_path, name, content, trained=("review",), **options):
    (tmp_path / name).write_text(content)
    table, positions = read_unlabelled(tmp_path / name, trained, False, **options)
    return [table.columns[i].cells for i in positions]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "good\nslow, but fine\n"),
        ("a.de", "good\r\nslow, but fine"),
        ("a.csv", 'Review\ngood\n"slow, but fine"\n'),
        ("a.csv", "text\ngood\nslow, but fine\n"),
        ("a.csv", 'good\n"slow, but fine"\n'),
        ("a.csv", "good\nslow, but fine\n"),
        ("a.csv", "id;review;note\n1;good;x\n2;slow, but fine;y\n"),
        ("a.txt", "id\treview\n1\tgood\n2\tslow, but fine\n"),
        ("a.csv", "Open tickets\n\ntext\ngood\nslow,\xa0but fine\n"),
        ("a.jsonl", '{"body": "good"}\n{"body": "slow, but fine"}'),
    ],
)
def test_one_text_a_row_is_found_however_it_is_saved(tmp_path, name, content):
    assert texts(tmp_path, name, content) == [["good", "slow, but fine"]]


def test_an_empty_line_keeps_its_place(tmp_path):
    assert texts(tmp_path, "a.txt", "a\n\nb\n") == [["a", None, "b"]]


def test_pairs_go_by_the_names_that_were_trained_on_or_by_the_flag(tmp_path):
    content = "answer,question\nyes,why\n"
    assert texts(tmp_path, "a.csv", content, ["question", "answer"]) == [["why"], ["yes"]]
    assert texts(tmp_path, "a.csv", content, ["a", "b"], text=["1", "0"]) == [["why"], ["yes"]]


def test_one_text_is_not_taken_for_a_pair(tmp_path):
    with pytest.raises(TorchdropError, match="reads two texts a row"):
        texts(tmp_path, "a.csv", "text\nwhy\n", ["question", "answer"])
