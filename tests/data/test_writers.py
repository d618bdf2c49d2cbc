import csv
import json

import openpyxl
import pytest

from torchdrop.data.table import Column
from torchdrop.data.writers import as_csv, write_columns
from torchdrop.errors import TorchdropError

TEXTS = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "-2.5", "a=b"]
COLUMNS = [Column("=name", TEXTS), Column("prediction", [-1.5] * len(TEXTS))]


def test_a_text_like_a_formula_stays_text_in_a_csv_and_numbers_stay_numbers(tmp_path):
    write_columns(tmp_path / "a.csv", COLUMNS)
    rows = list(csv.reader((tmp_path / "a.csv").read_text().splitlines()))
    assert [row[0] for row in rows] == ["'=name", *(f"'{t}" for t in TEXTS[:5]), "-2.5", "a=b"]
    assert rows[1][1] == "-1.5"


def test_a_workbook_and_json_lines_keep_every_text_as_it_is(tmp_path):
    write_columns(tmp_path / "a.xlsx", COLUMNS)
    cells = openpyxl.load_workbook(tmp_path / "a.xlsx").active["A"][1:]
    assert [(cell.value, cell.data_type) for cell in cells] == [(text, "s") for text in TEXTS]
    write_columns(tmp_path / "a.jsonl", COLUMNS)
    lines = (tmp_path / "a.jsonl").read_text().splitlines()
    assert [json.loads(line)["=name"] for line in lines] == TEXTS


def test_a_full_disk_leaves_the_earlier_file_whole(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    (tmp_path / "a.csv").write_text("earlier")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="No space"):
        write_columns(tmp_path / "a.csv", COLUMNS)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


def test_a_carriage_return_in_a_text_starts_no_row_and_no_formula(tmp_path):
    write_columns(tmp_path / "a.csv", [Column("text", ["a\r=1+1"]), Column("prediction", ["b"])])
    assert (tmp_path / "a.csv").read_bytes() == b'text,prediction\n"a\r=1+1",b\n'


def test_a_name_is_refused_only_if_the_file_system_refuses_it(tmp_path):
    write_columns(longest := tmp_path / f"{'a' * 250}.csv", COLUMNS)
    assert longest.read_text().startswith("'=name,prediction")
    with pytest.raises(TorchdropError, match="cannot be written: File name too long"):
        write_columns(tmp_path / "new" / f"{'a' * 300}.csv", COLUMNS)


@pytest.mark.parametrize(
    ("text", "is_escaped"),
    [
        *(
            (text, False)
            for text in ("+44 20 7946 0958", "+1 (555) 010-0100", "-5%", "-$3.50", "-")
        ),
        *((text, False) for text in ("@ada thanks!", "-1e5")),
        *((text, True) for text in ("=1", " =A1", "-2+3", "+A1", "-cmd|' /C calc'!A0", "@SUM(1)")),
    ],
)
def test_only_what_a_spreadsheet_would_run_is_escaped(text, is_escaped):
    assert as_csv([Column("x", [text])]) == "x\n" + "'" * is_escaped + text + "\n"
