import gzip
import io
import json
import pickle
from collections import OrderedDict
from pathlib import Path

import datasets
import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from torchdrop.data.images import load_image
from torchdrop.data.readers import read_table
from torchdrop.errors import TorchdropError
from torchdrop.tasks.registry import load_corpus

ROWS = [("the first text", "a"), ("the second text", "007")]


def rows_of(path, **options):
    train = load_corpus(path, **options).splits["train"]
    return [(*inputs, target) for inputs, target in zip(train.inputs, train.targets, strict=True)]


def save_book(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def save(path, rows):
    records = [{"text": text, "label": label} for text, label in rows]
    if path.suffix == ".xlsx":
        save_book(path, data=[("text", "label"), *rows])
    elif path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    elif path.suffix == ".json":
        path.write_text(json.dumps(records, indent=1))
    else:
        lines = "\n".join(json.dumps(record, ensure_ascii=False) for record in records)
        path.write_bytes(gzip.compress(lines.encode()))
    return path


cells = st.text('aé語1,;"\\\n\t\u2028 {[', max_size=8).map(lambda text: f"x{text}x")


@pytest.mark.parametrize("name", ["d.xlsx", "d.parquet", "d.json", "d.jsonl.gz"])
@given(rows=st.lists(st.tuples(cells, st.sampled_from(["NA", "007", "1.10"])), min_size=1))
def test_what_a_writer_writes_reads_back(tmp_path, name, rows):
    table = read_table(save(tmp_path / name, rows))
    assert list(zip(*(column.cells for column in table.columns), strict=True)) == rows


@pytest.mark.parametrize("name", ["d.xlsx", "d.parquet", "d.json", "d.jsonl.gz", "d.label"])
@given(at=st.floats(0, 1), patch=st.binary(max_size=6), cut=st.booleans())
def test_a_damaged_file_gives_a_table_or_a_message_naming_it(tmp_path, name, at, patch, cut):
    whole = b"A:b why ?\nC:d who ?" if "label" in name else save(tmp_path / name, ROWS).read_bytes()
    i = int(at * len(whole))
    (tmp_path / name).write_bytes(whole[:i] + patch + (b"" if cut else whole[i + len(patch) :]))
    try:
        table = read_table(tmp_path / name)
    except TorchdropError as error:
        assert name in str(error)
    else:
        assert {len(column.cells) for column in table.columns} == {len(table)}


@pytest.mark.parametrize(
    "whole",
    [
        {"version": 1, "data": [{"text": text, "label": label} for text, label in ROWS]},
        {"text": [ROWS[0][0], ROWS[1][0]], "label": ["a", "007"]},
        {"text": {"0": ROWS[0][0], "1": ROWS[1][0]}, "label": {"0": "a", "1": "007"}},
        {"columns": ["text", "label"], "index": [0, 1], "data": ROWS},
        {f"id{i}": {"text": text, "label": label} for i, (text, label) in enumerate(ROWS)},
    ],
)
def test_a_table_inside_one_json_object_is_found(tmp_path, whole):
    (tmp_path / "d.json").write_text(json.dumps(whole))
    assert rows_of(tmp_path / "d.json") == ROWS


def test_a_sheet_with_a_title_margins_and_empty_rows_gives_the_same_rows(tmp_path):
    rows = [("Reviews",), (), (" Text", "LABEL"), ROWS[0], (), ROWS[1]]
    assert rows_of(save_book(tmp_path / "d.xlsx", data=[(None, *row) for row in rows])) == ROWS


def test_numbers_in_a_sheet_are_exact_and_errors_are_empty(tmp_path):
    rows = [("text", "score"), ("a", 1.234), ("b", "#N/A"), ("c", 2)]
    assert rows_of(save_book(tmp_path / "d.xlsx", data=rows)) == [("a", 1.234), ("c", 2.0)]


def test_a_sheet_of_notes_beside_the_table_is_passed_over(tmp_path):
    book = save_book(tmp_path / "d.xlsx", notes=[("read me",)], data=[("text", "label"), *ROWS])
    assert rows_of(book) == ROWS


def test_one_of_several_sheets_must_be_named(tmp_path):
    book = save_book(tmp_path / "d.xlsx", notes=ROWS, data=[("text", "label"), *ROWS])
    with pytest.raises(TorchdropError, match=r"2 sheets: 'notes', 'data'.*d\.xlsx#notes"):
        read_table(book)
    with pytest.raises(TorchdropError, match="no sheet 'train'"):
        read_table(tmp_path / "d.xlsx#train")
    assert rows_of(tmp_path / "d.xlsx#Data") == ROWS


def test_trec_lines_give_the_coarse_label_or_on_request_the_fine_one(tmp_path):
    (tmp_path / "q.label").write_text("NUM:dist How far : is it ?\n\nLOC:city Where ?\n")
    assert rows_of(tmp_path / "q.label") == [("How far : is it ?", "NUM"), ("Where ?", "LOC")]
    assert rows_of(tmp_path / "q.label", label="fine")[1] == ("Where ?", "LOC:city")


def test_yelps_headerless_csv_keeps_its_first_row_and_its_quotes(tmp_path):
    lines = ['"5","They said \\""best\\"" and it was"', '"1","Cold food, and slow.\\nNever again"']
    (tmp_path / "train.csv").write_text("\n".join(lines))
    assert rows_of(tmp_path / "train.csv") == [
        ('They said \\"best\\" and it was', "5"),
        ("Cold food, and slow.\\nNever again", "1"),
    ]


def test_imdbs_folders_leave_out_its_unlabelled_reviews_and_its_lists(tmp_path):
    for name in ("neg/0_2.txt", "pos/1_9.txt", "unsup/2_0.txt", "urls_pos.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"review {name}\n")
    assert rows_of(tmp_path) == [("review neg/0_2.txt", "neg"), ("review pos/1_9.txt", "pos")]
    assert "'unsup'" in load_corpus(tmp_path).notes[0]


def test_cifars_python_batches_give_their_pixels_and_class_names(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (2, 3072), dtype=np.uint8)
    (tmp_path / "batches.meta").write_bytes(pickle.dumps({"label_names": ["ship", "cat"]}))
    for name in ("data_batch_1", "data_batch_2", "test_batch"):
        (tmp_path / name).write_bytes(pickle.dumps({"data": pixels, "labels": [1, 0]}, 4))
    corpus = load_corpus(tmp_path / "train", tmp_path / "test")
    assert corpus.classes == ["ship", "cat"]
    assert [split.targets for split in corpus.splits.values()] == [
        ["cat", "ship"] * n for n in (2, 1)
    ]
    image = load_image(corpus.splits["train"].inputs[0][0], "")
    assert image.getpixel((1, 0)) == tuple(pixels[0, 1::1024])


def test_a_pickle_that_holds_more_than_arrays_is_refused(tmp_path):
    for name in ("meta", "train"):
        (tmp_path / name).write_bytes(pickle.dumps(OrderedDict()))
    with pytest.raises(TorchdropError, match=r"asks for collections\.OrderedDict"):
        read_table(tmp_path / "train")


@pytest.fixture
def hub_folder(tmp_path, monkeypatch):
    """A data set laid out as a repository on the Hub is, with two configs."""
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.chdir(tmp_path)
    buffer = io.BytesIO()
    Image.new("RGB", (2, 2), "red").save(buffer, "PNG")
    label = datasets.ClassLabel(names=["no", "yes"])
    configs = {
        "words": (["a", "b", "c"], datasets.Value("string")),
        "photos": ([{"bytes": buffer.getvalue(), "path": None}] * 3, datasets.Image()),
    }
    card = "---\nconfigs:\n"
    for name, (cells, kind) in configs.items():
        features = datasets.Features({"x": kind, "label": label})
        rows = datasets.Dataset.from_dict({"x": cells, "label": [1, 0, 1]}, features)
        Path("repo", name).mkdir(parents=True)
        rows.to_parquet(f"repo/{name}/train-00000-of-00001.parquet")
        rows.select([1]).to_parquet(f"repo/{name}/validation-00000-of-00001.parquet")
        datasets.DatasetDict(train=rows).save_to_disk(f"saved-{name}")
        card += f"- config_name: {name}\n  data_dir: {name}\n"
    Path("repo/README.md").write_text(card + "---\n")


def test_a_hub_data_set_is_read_by_config_and_split(hub_folder):
    corpus = load_corpus(Path("hf:./repo:words:train[:2]"), Path("hf:./repo:words:validation"))
    assert corpus.classes == ["no", "yes"]
    assert [split.targets for split in corpus.splits.values()] == [["yes", "no"], ["no"]]
    assert rows_of(Path("hf:./saved-words")) == [("a", "yes"), ("b", "no"), ("c", "yes")]
    (image, _), *_ = rows_of(Path("hf:./repo:photos:train[1:]"))
    assert load_image(image, "").getpixel((0, 0)) == (255, 0, 0)
    with pytest.raises(TorchdropError, match=r"hf:NAME:CONFIG:SPLIT.*dev"):
        read_table(Path("hf:./repo:words:dev"))


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("d.csv", 'text,label\na,x\n"{}",y\n'),
        ("d.tsv", "text\tlabel\na\tx\n{}\ty\n"),
        ("d.jsonl", '\n{{"text": "a"}}\n{{"text": "{}"}}\n'),
    ],
)
def test_a_field_past_the_limit_is_refused_with_its_row(tmp_path, name, layout):
    (tmp_path / name).write_text(layout.format("a" * 10_000_001))
    with pytest.raises(TorchdropError, match=r"row 3: .* limit of 10,000,000 characters"):
        read_table(tmp_path / name)
