import shutil

import pytest
import torch
import transformers as hf

from tests.tasks import tiny
from tests.tasks.tiny import build_task
from torchdrop.errors import TorchdropError
from torchdrop.tasks.common.labelled.heads import ClassificationHead
from torchdrop.tasks.images.memory import pack
from torchdrop.tasks.images.scratch import build_image_model
from torchdrop.tasks.registry import load_corpus


@pytest.fixture
def colours(tmp_path):
    return load_corpus(tiny.write_colours(tmp_path / "colours", 2))


def rows_of(task, corpus):
    rows = task.encode(corpus.splits["train"], []).rows
    return [rows[i] for i in range(len(rows))]


@pytest.mark.parametrize(("side", "count", "kernel"), [(32, 11_173_962, 3), (224, 11_181_642, 7)])
def test_resnet18_has_the_cifar_stem_for_small_images(side, count, kernel):
    with torch.device("meta"):
        model, *_ = build_image_model(
            "scratch/resnet18", side, ClassificationHead("0123456789").config()
        )
        stem = model.resnet.embedder
        assert stem(torch.zeros(1, 3, side, side)).shape[-1] == (32 if side == 32 else 56)
    assert (model.num_parameters(), stem.embedder.convolution.kernel_size[0]) == (count, kernel)


def test_a_saved_cifar_resnet_carries_its_own_code(colours, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "m"))
    task = build_task("scratch/resnet18-quarter", colours, None)
    task.save(tmp_path / "saved")
    assert "torchdrop" not in (tmp_path / "saved/cifar_resnet.py").read_text()
    name = hf.AutoConfig.from_pretrained(tmp_path / "saved", trust_remote_code=True).auto_map
    kind = hf.dynamic_module_utils.get_class_from_dynamic_module(
        name["AutoModelForImageClassification"], tmp_path / "saved"
    )
    batch = task.collate(rows_of(task, colours))
    loaded = kind.from_pretrained(tmp_path / "saved")
    assert torch.equal(loaded(**batch).logits, task.model.eval()(**batch).logits)


@pytest.mark.parametrize("name", ["crop", "resized-crop", "flip", "randaugment"])
def test_an_augmentation_follows_its_seed_and_spares_eval_and_the_noise(colours, name):
    task = build_task("scratch/vit", colours, None, augment=(name,))
    plain = build_task("scratch/vit", colours, None)
    rows, state = rows_of(task, colours), torch.get_rng_state()

    def pixels(first):
        return task.collate([{**row, "seed": first + i} for i, row in enumerate(rows)])[
            "pixel_values"
        ]

    assert torch.equal(pixels(0), pixels(0))
    assert not torch.equal(pixels(0), pixels(10))
    assert torch.equal(task.collate(rows)["pixel_values"], plain.collate(rows)["pixel_values"])
    assert torch.equal(torch.get_rng_state(), state)


def test_the_image_size_is_set_where_the_model_allows_and_is_saved(colours, tmp_path):
    timm, vit = (str(tiny.save_image_model(tmp_path / name, name)) for name in ("timm", "vit"))
    build_task(timm, colours, None, image_size=48).save(tmp_path / "saved")
    again = build_task(str(tmp_path / "saved"), colours, None)
    assert again.collate(rows_of(again, colours))["pixel_values"].shape == (6, 3, 48, 48)
    with pytest.raises(TorchdropError, match="images of 8 pixels, and cannot read 48"):
        build_task(vit, colours, None, image_size=48)


def test_large_photos_give_the_same_batch_a_few_at_a_time(colours, monkeypatch):
    task = build_task("scratch/vit", colours, None)
    whole = task.collate(rows_of(task, colours))["pixel_values"]
    monkeypatch.setattr("torchdrop.tasks.images.model._PIXELS_AT_ONCE", 100)
    task = build_task("scratch/vit", colours, None)
    assert torch.equal(task.collate(rows_of(task, colours))["pixel_values"], whole)


@pytest.mark.parametrize("family", ["vit", "timm"])
@pytest.mark.parametrize("seed", [{}, {"seed": 3}])
def test_images_are_decoded_once_and_keep_their_pixels(colours, tmp_path, family, seed):
    model = str(tiny.save_image_model(tmp_path / family, family))
    task, streaming = (
        build_task(model, colours, None, augment=("crop",), workers=workers) for workers in (0, 1)
    )
    rows = [row | seed for row in rows_of(task, colours)]
    expected = streaming.collate(rows)["pixel_values"]
    task.collate(rows[1:4])
    assert torch.equal(task.collate(rows)["pixel_values"], expected)
    shutil.rmtree(tmp_path / "colours")
    assert torch.equal(task.collate(rows)["pixel_values"], expected)
    with pytest.raises(TorchdropError, match="cannot be read"):
        streaming.collate(rows)


def test_images_beyond_the_cap_are_read_from_disk(colours, tmp_path, monkeypatch):
    monkeypatch.setattr("torchdrop.tasks.images.model.MOST_BYTES", 2 * (3 * 8 * 8 + 3 * 1024))
    task = build_task(str(tiny.save_image_model(tmp_path / "vit", "vit")), colours, None)
    rows = rows_of(task, colours)
    expected = task.collate(rows)["pixel_values"]
    assert torch.equal(task.collate(rows)["pixel_values"], expected)
    shutil.rmtree(tmp_path / "colours")
    assert torch.equal(task.collate(rows[:2])["pixel_values"], expected[:2])
    with pytest.raises(TorchdropError, match="cannot be read"):
        task.collate(rows[2:3])


def test_pixels_are_packed_into_bytes_only_where_nothing_is_lost():
    levels = torch.randint(256, (3, 64, 64), generator=torch.Generator().manual_seed(0))
    levels[1], levels[2] = 7, levels[2] // 3
    pixels = (levels / 255 - 0.485) / 0.229
    assert torch.equal(pack(pixels).unpack(), pixels)
    assert pack(pixels).nbytes == 3 * 64 * 64 + 3 * 256 * 4
    finer = pixels + 1e-3 * torch.arange(64)
    assert torch.equal(pack(finer), finer)
