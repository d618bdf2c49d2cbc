"""Exports in which a plain reading gives wrong rows or wrong labels without any error."""

import json

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from torchdrop.data.image_depth import Levels, scale_problem
from torchdrop.data.images import deep_levels, load_image
from torchdrop.data.readers import read_table
from torchdrop.errors import TorchdropError
from torchdrop.tasks.registry import load_corpus


def write(path, labels, separator=","):
    lines = [f'a text of row {i}{separator}"{label}"' for i, label in enumerate(labels)]
    path.write_text("\n".join([f"text{separator}label", *lines]))
    return path


@pytest.mark.parametrize(
    ("column", "verdicts"),
    [
        ("answer", ["accept", "reject", "accept", "ignore"]),
        ("was_cancelled", [False, True, False, True]),
        ("was_cancelled", [0, 1, 0, 1]),
    ],
)
def test_rows_that_an_annotator_turned_down_are_skipped(tmp_path, column, verdicts):
    rows = [{"text": f"row {i}", "label": "abcd"[i], column: v} for i, v in enumerate(verdicts)]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    corpus = load_corpus(tmp_path / "a.jsonl")
    assert corpus.splits["train"].targets == ["a", "c"]
    assert any("skipped 2 row(s)" in note for note in corpus.notes)


def test_the_verdict_itself_can_be_the_label(tmp_path):
    rows = [{"text": f"row {v}", "answer": v} for v in ("accept", "reject", "ignore")]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert load_corpus(tmp_path / "a.jsonl", label="answer").classes == ["accept", "reject"]


@pytest.mark.parametrize("mark", ["#", "/", "+", "\n", "::", " "])
def test_an_unusual_separator_of_labels_is_asked_about(tmp_path, mark):
    path = write(tmp_path / "a.csv", ["cat", f"cat{mark}dog", f"dog{mark}cat", "dog"])
    with pytest.raises(TorchdropError, match="--label-separator"):
        load_corpus(path, task="multilabel")
    assert load_corpus(path, label_separator=mark).classes == ["cat", "dog"]


@pytest.mark.parametrize(
    "both", ['{""choices"": [""a b"", ""c""]}', '{""a b"",c}', "{'a b', 'c'}", "('a b', 'c')"]
)
def test_a_tools_own_form_of_several_labels_is_read(tmp_path, both):
    path = write(tmp_path / "a.csv", ["a b", "c", both])
    targets = load_corpus(path, task="multilabel").splits["train"].targets
    assert targets == [("a b",), ("c",), ("a b", "c")]


def test_any_other_object_in_a_label_cell_is_refused(tmp_path):
    path = write(tmp_path / "a.csv", ["a", "b", '{""rating"": 3, ""by"": 7}'])
    with pytest.raises(TorchdropError, match=r"row 4.*should hold a list of labels"):
        load_corpus(path, task="multilabel")


def test_a_line_break_can_be_typed_as_an_escape(tmp_path):
    path = write(tmp_path / "a.csv", ["a", "b", "a\nb"])
    assert load_corpus(path, label_separator=r"\n").classes == ["a", "b"]


def test_a_decimal_mark_that_the_file_contradicts_is_refused(tmp_path):
    with pytest.raises(TorchdropError, match="'1,5' is no number"):
        load_corpus(write(tmp_path / "a.csv", ["1.200", "1,5"]), decimal_mark="point")


def test_hundreds_beside_a_point_are_asked_about(tmp_path):
    with pytest.raises(TorchdropError, match="--decimal-mark"):
        load_corpus(write(tmp_path / "a.csv", ["950", "1.234", "2.501"]))


def test_a_scale_is_judged_by_most_images_and_by_the_given_white():
    twelve_bits, hot = Levels(0, 4095, 65535), Levels(0, 65535, 65535)
    assert scale_problem([twelve_bits, twelve_bits, hot])
    assert scale_problem([twelve_bits], 4095) is None
    assert scale_problem([twelve_bits], 255) and scale_problem([Levels(0, 1, 1)], 4095)


def test_bytes_that_are_no_image_come_back_as_hexadecimal(tmp_path):
    pq.write_table(pa.table({"text": ["a film"], "key": [b"\xff\x00"]}), tmp_path / "a.parquet")
    assert read_table(tmp_path / "a.parquet").as_written()[1].cells == ["ff00"]


def test_such_a_mark_within_a_name_is_left_alone(tmp_path):
    path = write(tmp_path / "a.csv", ["C#", "TCP/IP", "C#|TCP/IP"])
    assert load_corpus(path, task="multilabel").classes == ["C#", "TCP/IP"]


@pytest.mark.parametrize("separator", ",;")
def test_a_point_that_may_group_thousands_is_asked_about(tmp_path, separator):
    path = write(tmp_path / "a.csv", ["950", "1.200", "2.450"], separator)
    with pytest.raises(TorchdropError, match=r"could mean 1200 or 1\.2.*--decimal-mark"):
        load_corpus(path, task="regression")
    for mark, numbers in {"comma": [950, 1200, 2450], "point": [950, 1.2, 2.45]}.items():
        assert load_corpus(path, decimal_mark=mark).splits["train"].targets == numbers


def test_a_formula_without_a_saved_value_is_refused_where_it_is_needed(tmp_path):
    book = openpyxl.Workbook()
    for row in (["text", "label", "length"], ["a fine film", "a", "=LEN(A2)"], ["dull", "b", 4]):
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    assert load_corpus(tmp_path / "a.xlsx").classes == ["a", "b"]
    with pytest.raises(TorchdropError, match=r"row 2: column 'length' holds a formula"):
        load_corpus(tmp_path / "a.xlsx", label="length")


@pytest.mark.parametrize(
    ("dtype", "white", "is_clear"),
    [
        ("float32", 1, True),
        ("uint16", 65535, True),
        ("uint16", 4095, False),
        ("float32", 9e3, False),
    ],
)
def test_deep_images_get_one_scale_or_a_question(tmp_path, dtype, white, is_clear):
    paths = [tmp_path / "dim.tif", tmp_path / "bright.tif"]
    for path, level in zip(paths, (0.251, 0.751), strict=True):
        Image.fromarray(np.full((4, 4), level * white).astype(dtype)).save(path)
    assert (scale_problem(deep_levels(paths)) is None) == is_clear
    loaded = [load_image(path, "", None if is_clear else white) for path in paths]
    assert [image.getpixel((0, 0)) for image in loaded] == [(64, 64, 64), (192, 192, 192)]
