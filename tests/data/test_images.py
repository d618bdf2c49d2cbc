import io
import shutil
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from tests.tasks import tiny
from torchdrop.data.images import load_image
from torchdrop.errors import TorchdropError
from torchdrop.tasks.registry import load_corpus


def noise(seed, side=64):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (side, side, 3), "uint8"))


@pytest.mark.parametrize(
    ("mode", "colour", "expected"),
    [
        ("L", 90, (90, 90, 90)),
        ("LA", (0, 0), (255, 255, 255)),
        ("RGBA", (0, 0, 0, 0), (255, 255, 255)),
        ("RGBA", (200, 0, 0, 255), (200, 0, 0)),
        ("CMYK", (0, 255, 255, 0), (255, 0, 0)),
        ("I", 0x4000, (64, 64, 64)),
        ("I", 64, (64, 64, 64)),
    ],
)
def test_every_mode_comes_out_as_a_viewer_shows_it(tmp_path, mode, colour, expected):
    Image.new(mode, (2, 2), colour).save(tmp_path / "a.tiff")
    assert load_image(tmp_path / "a.tiff", "").getpixel((0, 0)) == expected


def test_images_that_are_no_images_or_cut_short_are_skipped_and_counted(tmp_path):
    tiny.write_colours(tmp_path, each=2)
    (tmp_path / "blue/page.png").write_text("not found")
    noise(0).save(cut := tmp_path / "red/cut.jpg")
    cut.write_bytes(cut.read_bytes()[:1500])
    corpus = load_corpus(tmp_path)
    assert len(corpus.splits["train"]) == 6
    assert "skipped 2 of 8 images" in corpus.notes[0]
    assert "page.png" in corpus.notes[0]


def test_a_folder_of_mostly_unreadable_images_is_refused(tmp_path):
    for file in sorted(tiny.write_colours(tmp_path, each=1).rglob("*.png"))[:2]:
        file.write_text("a pointer to a file")
    with pytest.raises(TorchdropError, match="2 of 3 images are unreadable"):
        load_corpus(tmp_path)


@pytest.mark.parametrize("side", [13_000, 50_000])
def test_an_image_past_the_limit_is_refused_from_its_header(tmp_path, side):
    tiny.write_colours(tmp_path, each=1)
    (tmp_path / "red/huge.pgm").write_bytes(f"P5 {side} {side} 255\n".encode())
    with pytest.raises(TorchdropError, match=r"huge\.pgm: .* limit of 150,000,000 pixels"):
        load_corpus(tmp_path)


def test_a_copy_of_a_training_image_in_eval_is_counted(tmp_path):
    tiny.write_colours(tmp_path / "train", each=2)
    (tmp_path / "val/red").mkdir(parents=True)
    shutil.copy(tmp_path / "train/red/0.png", tmp_path / "val/red/copy.png")
    noise(0).save(tmp_path / "val/red/new.png")
    notes = load_corpus(tmp_path / "train", tmp_path / "val").divide(None, 0).notes
    assert notes[0].startswith("1 of the 2 eval rows")


def test_a_table_may_name_its_images(tmp_path):
    tiny.write_colours(tmp_path / "all", each=1)
    (tmp_path / "d.csv").write_text("file,label\nall/red/0.png,warm\nall\\blue\\0.png,cold\n")
    corpus = load_corpus(tmp_path / "d.csv")
    assert corpus.modality == "image"
    assert corpus.splits["train"].inputs[1] == (tmp_path / "all/blue/0.png",)
    (tmp_path / "d.csv").write_text("file,label\nred/0.png,warm\nblue/0.png,cold\n")
    with pytest.raises(TorchdropError, match=r"0\.png does not exist"):
        load_corpus(tmp_path / "d.csv")


@pytest.mark.parametrize("layout", ["folder", "parquet"])
def test_a_loaded_corpus_holds_no_pixels(tmp_path, layout):
    files = []
    for i in range(60):
        noise(i, 128).save(buffer := io.BytesIO(), "BMP")
        files.append(buffer.getvalue())
        (tmp_path / f"folder/{i % 2}").mkdir(parents=True, exist_ok=True)
        (tmp_path / f"folder/{i % 2}/{i}.bmp").write_bytes(files[-1])
    pq.write_table(pa.table({"image": files, "label": [0, 1] * 30}), tmp_path / "d.parquet")
    path = tmp_path / ("folder" if layout == "folder" else "d.parquet")
    load_corpus(path)  # whatever is imported on first use is no part of the measure
    before = pa.total_allocated_bytes()
    tracemalloc.start()
    corpus = load_corpus(path)
    held = tracemalloc.get_traced_memory()[0] + pa.total_allocated_bytes() - before
    tracemalloc.stop()
    assert held < sum(map(len, files)) / 20
    if layout == "parquet":  # views of one mapping lie end to end, and copies would not
        (first,), (second,) = corpus.splits["train"].inputs[:2]
        assert second.data.address == first.data.address + len(files[0])
    assert load_image(corpus.splits["train"].inputs[0][0], "").tobytes() == noise(0, 128).tobytes()
