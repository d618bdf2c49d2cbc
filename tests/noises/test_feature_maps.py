"""DropBlock and SpatialDropout."""

import pytest
import torch
import torch.nn.functional as F
import torchvision
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

import torchdrop as td
from tests import families
from tests.helpers import assert_same
from torchdrop.noises.drop_block import drop_block

sides = st.integers(4, 56)


def dropped(noise, *shape):
    model = nn.Sequential(nn.Identity())
    td.apply(model, noise)
    return model(torch.ones(shape))


@pytest.fixture(params=[True, False], ids=["cpu", "any device"])
def _either_path(request, monkeypatch):
    monkeypatch.setattr("torchdrop.engine.patching.masks.has_fast_path", lambda _: request.param)


@pytest.mark.usefixtures("_either_path")
@given(st.floats(0.02, 0.5), sides, sides, st.integers(1, 9))
@example(0.1, 4, 4, 7)
@example(0.3, 8, 8, 7)
@example(0.5, 56, 56, 7)
@example(0.5, 7, 14, 4)
def test_dropblock_drops_the_share_that_was_asked_for(p, height, width, block):
    torch.manual_seed(0)
    channels = int(3000 * min(block, height, width) ** 2 / (p * height * width)) + 1
    output = dropped(td.DropBlock(p, block_size=block, target="0"), 1, channels, height, width)
    assert output.eq(0).float().mean() == pytest.approx(p, rel=0.1)
    assert output.mean() == pytest.approx(1, rel=1e-3)


@pytest.mark.usefixtures("_either_path")
@pytest.mark.parametrize("block", [2, 3, 4])
def test_what_dropblock_drops_is_made_of_whole_squares(block):
    gone = dropped(td.DropBlock(0.2, block_size=block, target="0"), 8, 8, 9, 13).eq(0).float()
    whole = F.avg_pool2d(gone, block, stride=1).gt(0.999).float()
    assert torch.equal(F.max_pool2d(F.pad(whole, [block - 1] * 4), block, stride=1), gone)
    assert not torch.equal(gone[:, 0], gone[:, 1])


@pytest.mark.usefixtures("_either_path")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dropblocks_gradient_passes_through_the_same_blocks(dtype):
    model = nn.Sequential(nn.Identity())
    td.apply(model, td.DropBlock(0.3, block_size=3, target="0"))
    x = torch.ones(4, 4, 8, 9, dtype=dtype).to(memory_format=torch.channels_last).requires_grad_()
    output = model(x)
    output.sum().backward()
    assert not output.all()
    assert torch.equal(x.grad, output)


def test_spatial_dropout_drops_whole_channels():
    output = dropped(td.SpatialDropout(0.3, target="0"), 64, 64, 3, 3).flatten(2)
    assert torch.equal(output.amin(-1), output.amax(-1))
    assert output.eq(0).float().mean() == pytest.approx(0.3, abs=0.03)
    assert_same(output.unique(), torch.tensor([0, 1 / 0.7]))


@pytest.mark.parametrize("noise", [td.DropBlock, td.SpatialDropout])
def test_the_default_is_the_last_two_stages_and_a_target_moves_it(noise):
    def stages(**where):
        handle = td.apply(torchvision.models.resnet18(), noise(**where))
        return {site.path.partition(".")[0] for site in handle.sites}

    assert stages() == {"layer3", "layer4"}
    assert stages(target="layer1") == {"layer1"}
    assert stages(exclude="layer3") == {"layer4"}


def test_a_plain_convolutional_network_is_staged_by_its_pooling():
    layers = [(nn.Conv2d(3, 3, 3), nn.ReLU(), nn.MaxPool2d(2)) for _ in range(3)]
    model = nn.Sequential(*(layer for stage in layers for layer in stage))
    assert [site.path for site in td.apply(model, td.DropBlock()).sites] == ["3", "6"]


@pytest.mark.parametrize("family", ["bert", "vit"])
def test_a_model_without_feature_maps_is_refused(family):
    with pytest.raises(td.TorchdropError, match=r"(?s)no convolutional feature map.*drophead"):
        td.apply(families.build(family), td.DropBlock())


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.tuples(*[st.integers(1, 9)] * 4),
    st.integers(1, 7),
    st.floats(0.01, 0.9),
    st.sampled_from([torch.float32, torch.float64, torch.bfloat16]),
)
def test_the_fast_form_scales_by_the_cells_that_it_kept_in_any_layout(shape, side, p, dtype):
    found = []
    for layout in (torch.contiguous_format, torch.channels_last):
        torch.manual_seed(0)
        x = torch.ones(shape, dtype=dtype).to(memory_format=layout).requires_grad_()
        y = drop_block(x, p, side)
        kept = y != 0
        torch.testing.assert_close(y, (kept.double() * y.numel() / max(kept.sum(), 1)).to(dtype))
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], y.detach())
        found.append(kept)
    assert found[0].equal(found[1])
