"""Tables and folders as other tools leave them."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from torchdrop.errors import TorchdropError
from torchdrop.tasks.registry import load_corpus


def test_the_header_that_pandas_gives_unnamed_columns_is_no_row(tmp_path):
    (tmp_path / "a.csv").write_text(",0,1\n0,a good film,1\n1,a bad film,0\n2,a fine film,1\n")
    train = load_corpus(tmp_path / "a.csv").splits["train"]
    assert (train.inputs[0], train.targets) == (("a good film",), ["1", "0", "1"])


def test_the_index_that_pandas_puts_in_parquet_is_no_label(tmp_path):
    columns = {"message": ["a good film", "a bad film"], "kind": ["yes", "no"]}
    pq.write_table(pa.table({**columns, "__index_level_0__": [7, 3]}), tmp_path / "a.parquet")
    assert load_corpus(tmp_path / "a.parquet").label_column == "kind"


@pytest.mark.parametrize(
    ("cells", "classes"),
    [
        (['"[fine art, film]"', "[fine art]"], ["film", "fine art"]),
        (["[0 1 1]", "[1 0 0]"], ["0", "1", "2"]),
    ],
)
def test_spaces_in_a_list_separate_numbers_but_not_names(tmp_path, cells, classes):
    (tmp_path / "a.csv").write_text(f"text,tags\none,{cells[0]}\ntwo,{cells[1]}\n")
    assert load_corpus(tmp_path / "a.csv", task="multilabel").classes == classes


def test_splits_beside_another_folder_are_no_classes_but_train_alone_is_one(tmp_path):
    def add(name):
        (tmp_path / name).mkdir()
        (tmp_path / name / "1.txt").write_text(name)

    add("bus")
    add("train")
    assert load_corpus(tmp_path).classes == ["bus", "train"]
    add("test")
    with pytest.raises(TorchdropError, match="holds splits"):
        load_corpus(tmp_path)
