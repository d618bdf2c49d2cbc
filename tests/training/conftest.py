from dataclasses import replace

import pytest

from tests.tasks import tiny
from torchdrop.settings import Settings
from torchdrop.training.inputs import divide, read, resolve_metric
from torchdrop.training.reporter import Reporter
from torchdrop.training.setup import set_up


def prepare(settings, **changes):
    """Return the setup of a run with these changes."""
    settings = replace(settings, **changes)
    corpus = divide(read(settings), settings)
    return set_up(resolve_metric(settings, corpus), corpus, Reporter())


@pytest.fixture(scope="session")
def setups(tmp_path_factory):
    """Settings for a short run, by model family."""
    root = tmp_path_factory.mktemp("setups")
    tiny.write_reviews(root / "reviews.csv")
    tiny.write_colours(root / "colours", each=20)
    models = {
        "bert": (tiny.save_text_model(root / "bert"), root / "reviews.csv"),
        "vit": (tiny.save_image_model(root / "vit", "vit"), root / "colours"),
        "timm": (tiny.save_image_model(root / "timm", "timm"), root / "colours"),
    }
    setups = {
        family: Settings(
            model=str(model),
            train=data,
            method="none",
            epochs=3,
            lr=3e-3,
            batch_size=16,
            precision="fp32",
        )
        for family, (model, data) in models.items()
    }
    tiny.write_parallel(root / "numbers", 30)
    t5 = {"model": str(tiny.save_t5(root / "t5")), "train": root / "numbers", "beams": 2}
    augment = ("crop", "flip", "randaugment")
    return setups | {
        "t5": replace(
            setups["bert"], source="de", target="en", batch_size=None, batch_tokens=70, **t5
        ),
        "resnet": replace(setups["vit"], model="scratch/resnet18-quarter", augment=augment),
    }
