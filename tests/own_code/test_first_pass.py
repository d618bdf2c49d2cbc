"""What the first real pass confirms of a model's own code: axes, rates and shapes."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchdrop as td
from tests.helpers import assert_same, record_calls, record_outputs, step


class Block(nn.Module):
    """A residual block whose branch is a function of the block and its input."""

    def __init__(self, branch):
        super().__init__()
        self.branch, self.first, self.last = branch, nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return x + self.branch(self, x)


def dropped(branch, *shapes, **arguments):
    """Where the last of some batches went through a block unchanged."""
    model = nn.Sequential(Block(branch), Block(branch))
    td.apply(model, td.DropPath(0.5, target="0.last", **arguments))
    outputs = record_outputs(model[0])
    for shape in shapes:
        model(x := torch.randn(*shape, 4))
    return (outputs[-1] == x).all(-1)


def over_time(axis):
    return lambda block, x: block.last(block.first(x).cumsum(axis))


def flattened(axis):
    return lambda block, x: block.last(block.first(x).cumsum(axis).flatten(0, 1)).view_as(x)


def windows(block, x):
    return block.last(block.first(x).cumsum(1).reshape(-1, 2, 4)).view_as(x)


def written_in_place(block, x):
    out = torch.zeros_like(x)
    for i in range(len(x)):
        out[i] = block.first(x[i]) + out[i - 1].clone()
    return block.last(out)


@pytest.mark.parametrize(
    ("branch", "time_axis"),
    [
        *((form(axis), axis) for form in (over_time, flattened) for axis in (0, 1)),
        (windows, 1),
        (written_in_place, 0),
        (lambda block, x: checkpoint(over_time(0), block, x, use_reentrant=False), 0),
        (lambda block, x: block.last((x * 0).cumsum(0)), 0),
    ],
)
@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_whole_examples_are_dropped_however_they_lie(branch, time_axis, context):
    for shapes in (
        [(16, 16)],
        [(16, 16), (12, 18)],
        [(6, 1) if time_axis == 0 else (1, 6), (16, 16)],
    ):
        with context():
            mask = dropped(branch, *shapes)
        assert mask.all(time_axis).equal(mask.any(time_axis))
        assert 0 < mask.float().mean() < 1


def test_a_model_that_mixes_every_axis_is_refused_until_the_axis_is_named():
    def mixing(block, x):
        return block.last(x.cumsum(0).cumsum(1))

    with pytest.raises(td.TorchdropError, match=r"'0.last' in Sequential.*DropPath\(batch_axis=0"):
        dropped(mixing, (16, 16))
    mask = dropped(mixing, (16, 16), batch_axis=1)
    assert mask.all(0).equal(mask.any(0)) and mask.any()
    with pytest.raises(td.TorchdropError, match="batch_axis=5 is not among"):
        dropped(mixing, (16, 16), batch_axis=5)


def test_batch_norm_does_not_hide_the_axis_and_its_statistics_move_once():
    class Normed(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.norm, self.last = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)

        def forward(self, x):
            h = self.norm(self.first(x).permute(1, 2, 0)).permute(2, 0, 1)
            self.branch = self.last(h)
            return (x + self.branch).mean(0)

    model = Normed()
    td.apply(model, td.DropPath(0.5, target="last"))
    model(torch.randn(16, 16, 4))
    mask = (model.branch == 0).all(-1)
    assert mask.all(0).equal(mask.any(0)) and mask.any()
    assert model.norm.num_batches_tracked == 1 and model.norm.running_mean.isfinite().all()


class Rated(nn.Module):
    """A wide layer, and a function of the module and its activations that uses ``drop_value``."""

    def __init__(self, value, noise):
        super().__init__()
        self.drop_value, self.noise = value, noise
        self.wide, self.out = nn.Linear(4, 2000), nn.Linear(2000, 2)

    def forward(self, x):
        return self.out(self.noise(self.wide(x), self.drop_value, self.training))


def unscaled_keep(h, keep, training):
    return h * torch.bernoulli(torch.full_like(h, keep)) if training else h * keep


RATES = {
    "keep, through torch": (0.8, lambda h, keep, on: F.dropout(h, 1 - keep, on)),
    "keep of a half": (0.5, lambda h, keep, on: F.dropout(h, 1 - keep, on)),
    "keep of one": (1.0, lambda h, keep, on: F.dropout(h, 1 - keep, on)),
    "keep, by hand": (0.8, lambda h, k, on: h * (torch.rand_like(h) < k) / k if on else h),
    "rate, by hand": (0.2, lambda h, p, on: h * (torch.rand_like(h) >= p) / (1 - p) if on else h),
    "halved": (0.4, lambda h, p, on: F.dropout(h, p / 2, on)),
}


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("name", RATES)
def test_an_attribute_is_set_so_that_the_asked_share_drops(name, is_compiled):
    model, seen = Rated(*RATES[name]), []
    model.out.register_forward_pre_hook(lambda _, args: seen.append((args[0] == 0).float().mean()))
    td.apply(model, td.Dropout(0.1))
    if is_compiled:
        model.compile(backend="eager")
    for _ in range(2):
        model(torch.randn(16, 4))
    assert list(map(float, seen)) == pytest.approx([0.1, 0.1], abs=0.01)
    assert model.drop_value == RATES[name][0]


@pytest.mark.parametrize(
    "arguments",
    [*RATES.values(), (0.8, unscaled_keep), (0.3, lambda h, least, _: h * (h.abs() > least))],
)
def test_the_dense_pass_is_eval_mode_whatever_the_attribute_means(arguments):
    model, x = Rated(*arguments), torch.randn(16, 4)
    wanted = model.eval()(x)
    with td.apply(model.train(), "none"):
        assert_same(model(x), wanted)
    with td.apply(model, "default").dense():
        assert_same([model(x), model(x)], [wanted, wanted])


def test_a_rate_that_no_value_turns_off_is_refused():
    model = Rated(0.8, unscaled_keep)
    td.apply(model, td.Dropout(0.1))
    with pytest.raises(td.TorchdropError, match=r"'drop_value' of Rated cannot be set.*exclude="):
        model(torch.randn(16, 4))


class PatchHead(nn.Module):
    def __init__(self, head):
        super().__init__()
        sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        self.encoder = hf.Dinov2Model(hf.Dinov2Config(**sizes, image_size=16, patch_size=4))
        self.head = head

    def forward(self, images):
        return self.head(self.encoder(images).last_hidden_state[:, 1:])


@pytest.mark.parametrize(
    "head",
    [lambda x: x.reshape(-1, 4, 4, 8), lambda x: x.reshape(4, 4, 4, 8), lambda x: x[..., :3]],
)
def test_patch_dropout_refuses_outputs_that_change_shape(head):
    model = PatchHead(head).train()
    td.apply(model, td.PatchDropout(0.5))
    for _ in range(2):
        with pytest.raises(td.TorchdropError, match="cannot remove patches: PatchHead then"):
            model(torch.randn(4, 3, 16, 16))


def test_patch_dropout_accepts_pooling_and_outputs_that_may_shrink():
    for head, arguments, shape in (
        (lambda x: x.mean(1), {}, (4, 8)),
        (lambda x: x, {}, (4, 8, 8)),
        (lambda x: x[..., :3], {"check_shapes": False}, (4, 8, 3)),
    ):
        model = PatchHead(head).train()
        td.apply(model, td.PatchDropout(0.5, **arguments))
        assert model(torch.randn(4, 3, 16, 16)).shape == shape


def test_patch_dropout_removes_patches_and_not_images_from_a_time_first_stack():
    class Clip(nn.Module):
        def __init__(self):
            super().__init__()
            self.patch_embed, self.head = nn.Conv2d(3, 8, 4, 4), nn.Linear(8, 3)
            self.layers = nn.Sequential(*(nn.TransformerEncoderLayer(8, 2, 16) for _ in range(2)))

        def forward(self, x):
            return self.head(self.layers(self.patch_embed(x).flatten(2).permute(2, 0, 1)).mean(0))

    model = Clip()
    td.apply(model, td.PatchDropout(0.5), loss_fn=F.cross_entropy)
    outputs = record_outputs(model.layers)
    step(model, {"x": torch.randn(20, 3, 16, 16), "labels": torch.arange(20) % 3})
    assert [x.shape for x in outputs] == [(8, 20, 8)]


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant, self.first, self.last = reentrant, nn.Linear(4, 8), nn.Linear(8, 2)

    def forward(self, x):
        def drop(h):
            return F.dropout(h, 0.5, self.training).tanh()

        return self.last(checkpoint(drop, self.first(x), use_reentrant=self.reentrant))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_dropout_that_a_checkpoint_would_repeat_with_other_masks_is_refused(reentrant):
    model = Checkpointed(reentrant)
    td.apply(model, td.Dropout(0.2))
    with pytest.raises(td.TorchdropError, match="Make that function a method of Checkpointed"):
        model(torch.randn(3, 4))


def test_lazy_modules_get_their_weights_from_the_real_call():
    model = Rated(*RATES["keep, through torch"])
    model.wide = nn.Sequential(nn.LazyLinear(2000), nn.LazyBatchNorm1d())
    td.apply(model, td.Dropout(0.1), td.DropPath(0.1, target="out"))
    seen = []
    model.out.register_forward_pre_hook(lambda _, args: seen.append((args[0] == 0).float().mean()))
    for _ in range(2):
        model(torch.randn(16, 4))
    assert float(seen[-1]) == pytest.approx(0.1, abs=0.01)


class Residual(nn.Module):
    """Its modules are defined in the given order."""

    def __init__(self, order, branch, shortcut=lambda m, x: x):
        super().__init__()
        self.branch, self.shortcut = branch, shortcut
        for name in order.split():
            self.add_module(
                name, nn.BatchNorm2d(4) if "bn" in name else nn.Conv2d(4, 4, 3, padding=1)
            )

    def forward(self, x):
        return self.branch(self, x) + self.shortcut(self, x)


BLOCKS = {
    "a projection defined last": (
        "conv1 conv2 bn1 conv3",
        lambda m, x: m.bn1(m.conv2(m.conv1(x).relu())),
        lambda m, x: m.conv3(x),
    ),
    "norms defined last": ("conv1 conv2 bn1", lambda m, x: m.conv2(m.bn1(m.conv1(x)).relu())),
    "norms defined first": ("bn1 conv1 conv2", lambda m, x: m.bn1(m.conv2(m.conv1(x).relu()))),
    "a gate": ("conv3 conv1 conv2", lambda m, x: m.conv3(F.silu(m.conv1(x)) * m.conv2(x))),
}  # fmt: skip


@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("name", BLOCKS)
def test_drop_path_drops_the_branch_whatever_order_its_modules_were_defined_in(name, checkpoints):
    model, x = nn.Sequential(*(Residual(*BLOCKS[name]) for _ in range(2))), torch.randn(32, 4, 3, 3)
    block = model[0]
    shortcut, whole = block.shortcut(block, x), block.branch(block, x)
    outputs = record_outputs(block)
    handle = td.apply(model, td.DropPath(0.5, by_depth=False))

    def loss():
        return sum(checkpoint(one, x, use_reentrant=False).sum() for one in model)

    for _ in range(2):
        outputs.clear()
        (handle.loss(loss) if checkpoints else model(x).sum()).backward()
        kept = (outputs[0] != shortcut).flatten(1).any(1)
        assert 6 < kept.sum() < 26
        assert_same(outputs[0], shortcut + 2 * kept[:, None, None, None] * whole)


class ByHand(nn.Module):
    def __init__(self, style):
        super().__init__()
        self.style, self.survival, self.dropout, self.gain = style, 0.8, 0.2, 0.5
        self.settings = SimpleNamespace(share=0.2)
        self.wide, self.out = nn.Linear(4, 2000), nn.Linear(2000, 2)
        if style != "guarded":
            del self.dropout

    def forward(self, x):
        h = self.wide(x) * self.gain
        if not self.training or (self.style == "guarded" and not self.dropout):
            return self.out(h)
        keep = {"config": 1 - self.settings.share, "literal": 0.8}.get(self.style, self.survival)
        if self.style == "floor":
            return self.out(h / keep * (keep + torch.rand_like(h)).floor())
        return self.out(h * torch.bernoulli(torch.full_like(h, keep)) / keep)


@pytest.mark.parametrize("style", ["attribute", "config", "guarded", "floor", "literal"])
def test_a_hand_made_mask_is_found_whatever_its_rate_is_called(style):
    model, x, seen = ByHand(style), torch.randn(16, 4), []
    wanted = model.eval()(x)
    with td.apply(model.train(), "none"):
        assert_same([model(x), model(x)], [wanted, wanted])
    model.out.register_forward_hook(lambda m, args, y: seen.append((args[0], y)))
    handle = td.apply(model, td.Dropout(0.4))
    if style == "literal":
        with pytest.raises(td.TorchdropError, match="of ByHand cannot be set"):
            model(x)
        return
    for _ in range(2):
        model(x)
        h, y = seen[-1]
        assert float((h == 0).float().mean()) == pytest.approx(0.4, abs=0.02)
        assert_same(y, F.linear(h, model.out.weight, model.out.bias))
    assert {site.kind for site in handle.sites} == {"dropout"}
    assert (model.survival, model.gain) == (0.8, 0.5)


@pytest.mark.parametrize("at", [0, -1])
def test_patch_dropout_keeps_the_class_token_at_either_end(at):
    class Vit(nn.Module):
        def __init__(self):
            super().__init__()
            self.patch_embed, self.extra = nn.Conv2d(3, 8, 4, 4), nn.Parameter(torch.ones(8))
            layers = (nn.TransformerEncoderLayer(8, 2, 16, batch_first=True) for _ in range(2))
            self.layers = nn.Sequential(*layers)

        def forward(self, x):
            tokens = [self.extra.expand(len(x), 1, 8), self.patch_embed(x).flatten(2).mT]
            return self.layers(torch.cat(tokens[:: at or 1], 1))[:, at]

    model = Vit()
    calls = record_calls(model.layers[0])
    td.apply(model, td.PatchDropout(0.5))
    model(torch.randn(20, 3, 16, 16))
    assert calls[-1][0].shape == (20, 9, 8) and (calls[-1][0][:, at] == 1).all()
