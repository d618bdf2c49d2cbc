"""Files whose shape once cost far more than their size. Counts stand in for time and memory."""

import gzip
import json
import tracemalloc

import openpyxl
import pytest

from torchdrop.data.readers import read_table
from torchdrop.data.unlabelled import read_unlabelled
from torchdrop.errors import TorchdropError


def test_a_small_file_that_unpacks_past_the_limit_is_refused_there(tmp_path, monkeypatch):
    monkeypatch.setattr("torchdrop.data.formats.packing.ALWAYS_UNPACKED", 10_000)
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"a" * 2**20) * 8 + b"damaged, if reached")
    with pytest.raises(TorchdropError, match=r"100 times its size\. Unpack it first"):
        read_table(tmp_path / "a.csv.gz")


def test_rows_with_keys_of_their_own_take_memory_in_proportion(tmp_path):
    def peak(rows):
        lines = (json.dumps({"text": f"row {i}", f"note {i}": 1}) for i in range(rows))
        (tmp_path / "a.jsonl").write_text("\n".join(lines))
        tracemalloc.start()
        table = read_table(tmp_path / "a.jsonl")
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert list(table.columns[2].cells[:3]) == [None, "1", None]
        return most

    peak(10)  # imports
    assert peak(1200) < 6 * peak(300)


def test_a_stray_cell_adds_one_column(tmp_path):
    book = openpyxl.Workbook()
    for row in (["text", "label"], ["a fine film", "a"], ["a dull film", "b"]):
        book.active.append(row)
    book.active["XFD1"] = "note"
    book.save(tmp_path / "a.xlsx")
    names = [column.name for column in read_table(tmp_path / "a.xlsx").columns]
    assert names == ["text", "label", "note"]


def test_rows_of_very_different_lengths_are_refused_past_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("torchdrop.data.table.MAX_PADDING", 1000)
    (tmp_path / "a.csv").write_text("text,label" + ",x" * 100 + "\n" + "a film,a\n" * 20)
    with pytest.raises(TorchdropError, match="The limit is 1,000"):
        read_table(tmp_path / "a.csv")


def test_each_cell_is_tested_once_where_new_texts_follow_labelled_rows(tmp_path, monkeypatch):
    tested = []
    monkeypatch.setattr("torchdrop.data.formats.grid.is_number", tested.append)
    lines = ["text,label", *(f"old {i},a" for i in range(200)), *(f"new {i}" for i in range(200))]
    (tmp_path / "a.csv").write_text("\n".join(lines))
    table, _ = read_unlabelled(tmp_path / "a.csv", ["text"], False, ())
    assert len(table) == 400
    assert sum(text.startswith("old") for text in tested) < 100
