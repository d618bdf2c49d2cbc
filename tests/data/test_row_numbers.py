import csv

import pytest

from torchdrop.errors import TorchdropError
from torchdrop.tasks.registry import load_corpus, task_of

ROWS = [[f"Hello,\n\norder {i}\r\nThanks", "ab"[i % 2]] for i in range(6)]


def write(path, rows, start="", delimiter=","):
    with path.open("w", newline="") as file:
        file.write(start)
        csv.writer(file, delimiter=delimiter).writerows(rows)
    return path


@pytest.mark.parametrize(("start", "delimiter"), [("", ","), ("", "\t"), ("sep=;\r\n", ";")])
def test_rows_have_their_spreadsheet_numbers(tmp_path, start, delimiter):
    rows = [["text", "label"], *ROWS[:3], [], *ROWS[3:], [], ["Total", "6"]]
    corpus = load_corpus(write(tmp_path / "rows.csv", rows, start, delimiter))
    assert corpus.splits["train"].numbers == [2, 3, 4, 6, 7, 8]
    assert "skipped row 10 as a note or total" in corpus.notes[0]


def test_a_single_column_has_them_too(tmp_path):
    task = task_of(load_corpus(write(tmp_path / "rows.csv", [["text", "label"], *ROWS])))
    file = write(tmp_path / "new.csv", [["text"], *(row[:1] for row in ROWS)])
    assert list(task.read_unlabelled(file, ["text"], ())[0].numbers) == [2, 3, 4, 5, 6, 7]


@pytest.mark.parametrize("last", ['"not closed,a\n', "one,too,many\n"])
def test_an_error_names_the_spreadsheet_row(tmp_path, last):
    file = write(tmp_path / "rows.csv", [["text", "label"], *ROWS])
    file.write_bytes(file.read_bytes() + last.encode())
    with pytest.raises(TorchdropError, match="row 8:"):
        load_corpus(file)
