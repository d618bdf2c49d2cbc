import pytest

from tests.tasks import tiny
from torchdrop.study.settings import Settings


@pytest.fixture(autouse=True)
def quick_start(monkeypatch):
    """accelerate collects garbage before each run, which takes longer than these runs do."""
    monkeypatch.setattr("gc.collect", lambda *_: 0)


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
    return {
        family: Settings(
            str(model), data, "none", epochs=3, lr=3e-3, batch_size=16, precision="fp32"
        )
        for family, (model, data) in models.items()
    }
