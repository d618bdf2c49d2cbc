import pytest
import torch
import transformers as hf

from tests.tasks import tiny
from tests.tasks.tiny import build_task
from torchdrop.errors import TorchdropError
from torchdrop.tasks.common.labelled.heads import ClassificationHead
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
    assert torch.equal(task.collate(rows_of(task, colours))["pixel_values"], whole)
