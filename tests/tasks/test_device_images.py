"""Images that are kept and augmented on the device. Here that is the CPU."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.training.conftest import prepare, setups  # noqa: F401
from torchdrop.tasks.images.augment import Augmenter
from torchdrop.tasks.images.batch_augment import augment_batch

NAMES = ["crop", "flip", "resized-crop", "randaugment"]


def picture():
    """No turn, flip or change of colour leaves it the same."""
    y, x = np.mgrid[:16, :16]
    return np.stack([40 + 10 * x, 30 + 12 * y, 60 + (x * y) // 2], -1).astype(np.uint8)


def copies(count):
    return torch.from_numpy(picture()).permute(2, 0, 1).repeat(count, 1, 1, 1)


@pytest.mark.parametrize("name", NAMES)
def test_a_batch_is_augmented_as_torchvision_augments_each_image(name):
    count, one_by_one = 1500, Augmenter([name], 16)
    theirs = [np.asarray(one_by_one(Image.fromarray(picture()), seed)) for seed in range(count)]
    theirs = torch.from_numpy(np.stack(theirs)).permute(0, 3, 1, 2).float()
    ours = augment_batch(copies(count), [name], range(count)).float()
    assert theirs.std(0).mean() > 15
    for statistic in torch.mean, torch.std:
        assert (statistic(ours, 0) - statistic(theirs, 0)).abs().mean() < 2.5


@given(st.lists(st.integers(0, 2**32 - 1), min_size=2, max_size=6))
def test_an_images_changes_depend_on_its_seed_alone(seeds):
    together = augment_batch(copies(len(seeds)), NAMES, seeds)
    assert torch.equal(together[-1:], augment_batch(copies(1), NAMES, seeds[-1:]))


@pytest.mark.parametrize("family", ["vit", "timm", "resnet"])
def test_kept_images_are_the_processors(setups, family):  # noqa: F811
    setup = prepare(setups[family])
    split, task_model = setup.splits["train"], setup.task_model
    rows = [split.rows[i] for i in (7, 0, 31)]
    task_model.collate_on_device([split.select([31, 2])])
    found = task_model.collate_on_device([split])(rows)
    torch.testing.assert_close(found, task_model.collate(rows))


def test_an_accelerator_trains_on_kept_images_if_they_fit(setups, monkeypatch):  # noqa: F811
    def decodes_in_an_epoch():
        setup = prepare(setups["resnet"])
        object.__setattr__(setup, "device", "mps")
        batches, calls = setup.batches(), []
        original = setup.task_model._original
        setup.task_model._original = lambda row: calls.append(row) or original(row)
        first, second = (
            next(batches.load([[[0, 1]]] if batches.order(e) else []))[0] for e in (0, 1)
        )
        assert not torch.equal(first["pixel_values"], second["pixel_values"])
        return len(calls)

    assert decodes_in_an_epoch() == 0
    monkeypatch.setattr("torchdrop.tasks.images.device_memory._ROOM_ELSEWHERE", 1000)
    assert decodes_in_an_epoch() == 4
