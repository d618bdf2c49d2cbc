import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from torchdrop.data.images import load_image
from torchdrop.data.readers import FORMATS, read_table
from torchdrop.data.table import Column, Table
from torchdrop.data.unlabelled import read_unlabelled
from torchdrop.errors import TorchdropError
from torchdrop.tasks.registry import load_corpus

WORDS = ["NA", "null", "None", "007", "7", "nan"]


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "parquet"])
def test_words_that_look_missing_or_numeric_stay_text(tmp_path, suffix):
    path = tmp_path / f"data.{suffix}"
    if suffix == "parquet":
        pq.write_table(pa.table({"text": WORDS, "label": WORDS}), path)
    elif suffix == "jsonl":
        path.write_text("\n".join(json.dumps({"text": word, "label": word}) for word in WORDS))
    else:
        separator = "," if suffix == "csv" else "\t"
        path.write_text(f"text{separator}label\n" + "\n".join(w + separator + w for w in WORDS))
    corpus = load_corpus(path)
    assert corpus.splits["train"].inputs == [(word,) for word in WORDS]
    assert corpus.splits["train"].targets == WORDS
    assert corpus.classes == sorted(WORDS)


@pytest.mark.parametrize(
    "content",
    [
        '{"text": "a\u2028b", "label": 1}\n\n{"Label ": true, "TEXT": "c"}',
        '\ufeff[\n {"text": "a\u2028b",\n  "label": 1},\r\n {"text": "c", "label": true}\n]\n',
    ],
)
def test_json_lines_and_arrays_give_the_same_cells(tmp_path, content):
    (tmp_path / "data.jsonl").write_bytes(content.encode())
    table = read_table(tmp_path / "data.jsonl")
    assert [column.cells for column in table.columns] == [["a\u2028b", "c"], ["1", "true"]]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"text": ', "not valid JSON"),
        ("[1]", "object"),
        ('{"text": "b", "label": {"a": 1}}', "one text"),
    ],
)
def test_a_bad_json_line_is_named(tmp_path, line, cause):
    (tmp_path / "data.jsonl").write_text('{"text": "a", "label": 1}\n\n' + line)
    with pytest.raises(TorchdropError, match=f"data.jsonl, row 3: .*{cause}"):
        load_corpus(tmp_path / "data.jsonl")


def test_parquet_class_names_come_from_each_files_own_metadata(tmp_path):
    for name, classes in (("train", ["dog", "cat"]), ("eval", ["cat", "dog"])):
        info = {"info": {"features": {"kind": {"names": classes, "_type": "ClassLabel"}}}}
        table = pa.table({"text": ["a", "b", "c"], "kind": [0, 1, -1]})
        table = table.replace_schema_metadata({"huggingface": json.dumps(info)})
        pq.write_table(table, tmp_path / f"{name}.parquet")
    corpus = load_corpus(tmp_path / "train.parquet", tmp_path / "eval.parquet")
    assert corpus.classes == ["dog", "cat"]
    assert corpus.splits["train"].targets == ["dog", "cat"]
    assert corpus.splits["eval"].targets == ["cat", "dog"]


def put_images(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4)).save(root / name, "PNG")


def test_classes_are_shared_by_name_and_hidden_folders_are_not_classes(tmp_path):
    put_images(tmp_path / "train", "ant/1.png", "bee/1.PNG", "cat/deep/1.png", "cat/._1.png")
    put_images(tmp_path / "train", ".ipynb_checkpoints/1.png", "__MACOSX/1.png", "ant/.cache/1.png")
    put_images(tmp_path / "val", "cat/2.png")
    corpus = load_corpus(tmp_path / "train", tmp_path / "val")
    assert corpus.classes == corpus.splits["train"].targets == ["ant", "bee", "cat"]
    assert corpus.splits["eval"].targets == ["cat"]


def test_a_folder_of_splits_is_not_taken_for_classes(tmp_path):
    put_images(tmp_path, "train/ant/1.png", "val/ant/1.png")
    with pytest.raises(TorchdropError, match="splits, not classes"):
        read_table(tmp_path)


def test_images_come_out_upright_and_in_rgb(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("L", (8, 4)).save(tmp_path / "turned.jpg", exif=exif)
    Image.new("I;16", (2, 2), 0x8000).save(tmp_path / "deep.png")
    turned = load_image(tmp_path / "turned.jpg", "")
    assert (turned.size, turned.mode) == ((4, 8), "RGB")
    assert load_image(tmp_path / "deep.png", "").getpixel((0, 0)) == (128, 128, 128)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("trian.parquet", "Did you mean 'train.parquet'"),
        ("train.parquet", "not a readable Parquet"),
    ],
)
def test_an_unreadable_path_says_why(tmp_path, name, message):
    (tmp_path / "train.parquet").write_text("text,label")
    with pytest.raises(TorchdropError, match=message):
        read_table(tmp_path / name)


def test_one_entry_adds_a_format_for_training_and_for_prediction(tmp_path, monkeypatch):
    def read_arrows(path, expected):
        rows = [line.split(" -> ") for line in path.read_text().splitlines()]
        texts, labels = map(list, zip(*rows, strict=True))
        return Table(path, [Column("text", texts), Column("label", labels)], [1, 2])

    monkeypatch.setitem(FORMATS, (".arrows",), read_arrows)
    (tmp_path / "a.arrows").write_text("good -> yes\nbad -> no\n")
    assert load_corpus(tmp_path / "a.arrows").splits["train"].targets == ["yes", "no"]
    table, (position,) = read_unlabelled(tmp_path / "a.arrows", ["text"], False)
    assert table.columns[position].cells == ["good", "bad"]
    (tmp_path / "a.other").touch()
    with pytest.raises(TorchdropError, match=r"ends in \.csv, .*\.arrows"):
        read_table(tmp_path / "a.other")
