import openpyxl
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
        ("a.csv", ',message\n0,good\n1,"slow, but fine"\n'),
        ("a.csv", ',0\n0,good\n1,"slow, but fine"\n'),
        ("a.csv", 'Open tickets\nid,message\n1,good\n2,"slow, but fine"\n'),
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
    with pytest.raises(TorchdropError, match="reads 2 texts a row"):
        texts(tmp_path, "a.csv", "text\nwhy\n", ["question", "answer"])


@pytest.mark.parametrize("header", [[], ["Review"]])
def test_a_sheet_of_one_column_keeps_its_first_text(tmp_path, header):
    book, cells = openpyxl.Workbook(), ["great film", "slow", "great film"]
    for cell in header + cells:
        book.active.append([cell])
    book.save(tmp_path / "a.xlsx")
    table, _ = read_unlabelled(tmp_path / "a.xlsx", ["review"], False)
    assert table.columns[0].cells == cells


def test_without_a_header_the_positions_that_were_trained_on_count(tmp_path):
    content = "1,why is that,it just is\n0,who was it,it was me\n"
    questions, answers = ["why is that", "who was it"], ["it just is", "it was me"]
    assert texts(tmp_path, "a.csv", content, ["2", "1"]) == [answers, questions]
    assert texts(tmp_path, "a.csv", content, ["2"]) == [answers]


def test_row_numbers_are_not_taken_for_the_column_that_was_trained_on(tmp_path):
    assert texts(tmp_path, "a.csv", ",text\n0,good\n1,bad\n", ["0"]) == [["good", "bad"]]


@pytest.mark.parametrize(
    ("name", "content", "cells"),
    [
        ("a.csv", "text,label\ngood,pos\nnew one\nmore\n", ["good", "new one", "more"]),
        ("a.csv", "text,label\ngood,pos\n\nExported on Monday\n", ["good"]),
        ("a.txt", "Great product, review, five stars\n", ["Great product, review, five stars"]),
        ("a.txt", "Great, review, five stars\nbad\n", ["Great, review, five stars", "bad"]),
        ("a.csv", "good, but slow\nbad, and long\n", ["good, but slow", "bad, and long"]),
        ("a.json", '{"text":"good film","meta":[{"a":1}]}', ["good film"]),
        ("a.json", '[{"text":"good film","replies":[{"text":"no"}]}]', ["good film"]),
    ],
)
def test_no_text_is_taken_for_a_header_a_footer_or_a_wrapper(tmp_path, name, content, cells):
    assert texts(tmp_path, name, content) == [cells]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "name, review\nAnn, good\n"),
        ("a.csv", "good,but slow\nbad,and long\n"),
        ("a.json", '{"text":"good film","replies":[{"text":"no"}]}'),
    ],
)
def test_a_first_row_with_two_readings_is_refused(tmp_path, name, content):
    with pytest.raises(TorchdropError, match=f"{name}, row 1: .* could be"):
        texts(tmp_path, name, content)


def test_rows_below_a_text_of_two_lines_have_their_spreadsheet_numbers(tmp_path):
    (tmp_path / "a.csv").write_text('text\n"one\ntwo"\n\nthree\n')
    table, _ = read_unlabelled(tmp_path / "a.csv", ["text"], False)
    assert (table.columns[0].cells, table.numbers) == (["one\ntwo", None, "three"], [2, 3, 4])
