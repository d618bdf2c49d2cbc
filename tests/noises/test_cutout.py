import pytest
import torch
from torch import nn

import torchdrop as td
from tests import families
from tests.helpers import record_calls


@pytest.mark.parametrize("fill", ["zero", "random"])
@pytest.mark.parametrize("first", [lambda: nn.Conv2d(3, 2, 1), nn.Flatten])
def test_a_square_of_some_images_is_erased(fill, first):
    model, images = nn.Sequential(first()), torch.full((512, 3, 16, 24), 9.0)
    calls = record_calls(model[0])
    td.apply(model, td.Cutout(0.3, side=0.25, fill=fill))
    model(images)
    seen = calls[0][0]
    erased = seen != 9
    hit = erased.flatten(1).any(1)
    assert images.eq(9).all()
    assert hit.float().mean() == pytest.approx(0.3, abs=0.06)
    assert erased[hit].sum((2, 3)).eq(16).all()
    assert erased[hit].any(2).sum(-1).eq(4).all()
    assert erased.any(0).float().mean() > 0.9
    assert seen[erased].std() == pytest.approx(float(fill == "random"), abs=0.05)


def test_a_text_model_is_refused():
    with pytest.raises(td.TorchdropError, match="no image input"):
        td.apply(families.build("bert"), td.Cutout())
