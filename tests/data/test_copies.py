import csv
import io
import itertools
import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits

from torchdrop.data.copies import copy_groups
from torchdrop.data.examples import Examples
from torchdrop.data.images import Stored, check_images
from torchdrop.errors import TorchdropError
from torchdrop.tasks.registry import load_corpus

WORDS = list(map("".join, itertools.product("bdfgklmn", "aeiou", "rstvz", "aeiou")))
TEXT = "my parcel with order 48213 never arrived at the house"


def others(count=200, words=8, seed=0):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=words)) for _ in range(count)]


def groups_of(rows, labels=None):
    inputs = [row if isinstance(row, tuple) else (row,) for row in rows]
    labels = labels or ["one class"] * len(rows)
    return copy_groups(Examples(Path(), inputs, labels, list(range(len(rows)))))


@pytest.mark.parametrize(
    ("original", "copy"),
    [
        (TEXT, "My  parcel, with ORDER #48213, never arrived at the house!"),
        (TEXT, TEXT.replace("arrived", "arirved").replace("parcel", "parcl")),
        (TEXT, TEXT.replace("48213", "907")),
        (TEXT, TEXT.replace("never", "really never")),
        (TEXT, TEXT.replace("the ", "")),
        (TEXT, TEXT.replace("house", "office")),
        (TEXT, TEXT.replace("never arrived", "arrived never")),
        (TEXT, f"RE: Fwd: {TEXT}"),
        (TEXT, f"Dear support team,\n{TEXT}\nKind regards, Anna Smith. Sent from my phone"),
        (f"Hi all, {TEXT}. Bob", f"Good morning! {TEXT}. Thanks, Anna"),
        ("track order", "trakc order"),
        ("我的包裹到现在还没有送到", "你好 我的包裹到现在还没送到。"),
        ("मेरा पार्सल अभी तक नहीं आया है", "नमस्ते मेरा पार्सल अभी तक नहीं आया है"),
        ("พัสดุของฉันยังมาไม่ถึง", "พัสดุของฉันยังมาไม่ถึงค่ะ"),
        ("Посылка до сих пор не пришла", "посылка до сих пор не пришал"),
    ],
)
def test_a_near_copy_joins_its_original_and_no_other_row_does(original, copy):
    assert groups_of([original, *others(), copy]) == [*range(201), 0]


@pytest.mark.parametrize("rows", [[], ["a"], ["a", "b"], ["?", "!"], ["👍", "👎"], ["", "b c"]])
def test_few_and_tiny_texts_stay_apart(rows):
    assert groups_of(rows) == list(range(len(rows)))


def test_many_near_copies_of_each_row_are_one_group():
    rng = random.Random(0)
    rows = [f"{text} ref {rng.randrange(10**6)}" for _ in range(10) for text in others(30)]
    assert groups_of(rows) == list(range(30)) * 10


def test_every_column_must_be_near_in_either_order():
    first, second, third = others(3, 40, seed=1)
    rows = [(first, second), (f"RE: {second}", first), (first, third), (first, "ok"), (first, "")]
    rest = list(zip(others(), others(seed=2), strict=True))
    assert groups_of([*rows, *rest]) == [0, 0, *range(2, 205)]


@pytest.mark.parametrize("signed", [10, 60, 200])
def test_a_shared_disclaimer_makes_no_copy_and_hides_none(signed):
    (disclaimer,) = others(1, 150, seed=1)
    rows = [f"{text} {disclaimer}" if i < signed else text for i, text in enumerate(others(200, 5))]
    assert groups_of([*rows, f"Hello {rows[0]}"]) == [*range(200), 0]


def test_a_template_is_no_group():
    rows = [f"set an alarm for me at {i} in the morning" for i in range(100)]
    assert groups_of([*rows, *others(), rows[0].upper()]) == [*range(300), 0]


def test_another_label_parts_similar_rows_and_not_copies():
    rows = [
        "turn the kitchen lights on",
        "turn the kitchen lights off",
        "Turn the kitchen lights on",
    ]
    labels = ["on", "off", "off", *["other"] * 200]
    assert groups_of([*rows, *others()], labels)[:3] == [0, 1, 0]


def encoded(image, form="PNG"):
    file = io.BytesIO()
    image.save(file, form)
    return Stored(file.getvalue())


def image_groups(sources):
    count, inputs = len(sources), [(source,) for source in sources]
    fingerprints = list(check_images(sources, str))
    return copy_groups(Examples(Path(), inputs, ["a"] * count, [0] * count, fingerprints))


def test_a_picture_saved_again_or_resized_is_a_copy_and_another_colour_is_not():
    pixels = np.random.default_rng(0).integers(256, size=(20, 6, 6, 3), dtype=np.uint8)
    pictures = [Image.fromarray(one).resize((200, 150)) for one in pixels]
    copies = [encoded(pictures[0], "JPEG"), encoded(pictures[1].resize((64, 48)), "WEBP")]
    flat = [encoded(Image.new("RGB", (9, 9), colour)) for colour in ((255, 0, 0), (0, 130, 0))]
    assert image_groups([*map(encoded, pictures), *flat, *copies]) == [*range(22), 0, 1]


def test_distinct_small_digits_stay_apart():
    digits = (load_digits().images * 15).astype(np.uint8)
    assert image_groups([encoded(Image.fromarray(one)) for one in digits]) == list(range(1797))


def corpus_of(folder, **texts):
    for name, rows in texts.items():
        with (folder / f"{name}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("text", "label"), *zip(rows, itertools.cycle("ab"))])
    paths = {name: folder / f"{name}.csv" for name in texts}
    return load_corpus(paths["train"], paths.get("eval"), paths.get("test"))


@pytest.mark.parametrize("fold", [None, (2, 5)])
def test_no_split_parts_copies_unless_told_to(tmp_path, fold):
    texts = others(60)
    whole = corpus_of(tmp_path, train=[*texts, *texts, *(f"Hi, {text}" for text in texts)])

    def originals(corpus, name):
        return Counter((number - 2) % 60 for number in corpus.splits[name].numbers)

    divided = whole.divide(None, 0, fold)
    assert list(originals(divided, "eval").values()) == [3] * 12
    (note,) = divided.notes
    assert "120 of the 180 rows are copies or near copies of another, as row 62 is of row 2" in note
    parted = whole.divide(None, 0, fold, together=False)
    assert originals(parted, "eval") & originals(parted, "train")


@pytest.mark.parametrize("fold", [None, (1, 3)])
def test_only_copies_leave_nothing_to_hold_out(tmp_path, fold):
    with pytest.raises(TorchdropError, match=r"\(2 without copies.*--copies anywhere"):
        corpus_of(tmp_path, train=others(2) * 20).divide(None, 0, fold)


def test_near_copies_in_other_files_are_counted(tmp_path):
    texts = others(60)
    test = [f"RE: {texts[0]}", f"{texts[41]} thanks", *texts[50:]]
    whole = corpus_of(tmp_path, train=texts[:40], eval=texts[40:50], test=test)
    in_train, in_eval = whole.divide(None, 0).notes
    assert in_train.startswith("1 of the 12 test rows have an input that is in the training set")
    assert in_eval.startswith("1 of the 12 test rows are eval rows too")
