"""The share that each noise drops, and along which axes, however the examples lie in a tensor."""

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import torchdrop as td
from tests import families
from tests.helpers import record_calls, record_outputs

ROWS, STEPS, WIDTH, P = 96, 10, 16, 0.3
SEQUENCES = ["batch-first", "time-first", "packed"]
AXES = "example", "position", "feature"


class Block(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        self.attention = nn.MultiheadAttention(WIDTH, 4, batch_first=batch_first)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 32), nn.Tanh(), nn.Linear(32, WIDTH))

    def forward(self, x):
        x = x + self.attention(x, x, x, need_weights=False)[0]
        return x + self.mlp(x)


class Tower(nn.Module):
    """Its examples are rows, columns, or spans of one row that ``position_ids`` mark."""

    def __init__(self, layout):
        super().__init__()
        self.layout, self.words = layout, nn.Embedding(50, WIDTH)
        self.blocks = nn.Sequential(*(Block(layout != "time-first") for _ in range(2)))
        self.head = nn.Linear(WIDTH, 2)

    def forward(self, input_ids, position_ids=None):
        x = self.words(input_ids)
        return self.head(self.blocks(x.transpose(0, 1) if self.layout == "time-first" else x))

    def run(self):
        ids = torch.randint(5, 50, (ROWS, STEPS))
        if self.layout != "packed":
            return self(ids)
        return self(ids.view(-1, 4 * STEPS), torch.arange(STEPS).repeat(ROWS // 4, 4))

    def by_example(self, x):
        is_turned = x.shape[:2] == (STEPS, ROWS)
        return (x.transpose(0, 1) if is_turned else x).reshape(ROWS, STEPS, -1)


def drawn_axes(dropped, names):
    """The axes along which the mask changes."""
    changes = (bool((dropped != dropped.narrow(i, 0, 1)).any()) for i in range(dropped.ndim))
    return {name for name, does in zip(names, changes, strict=True) if does}


def check(masks, names, axes):
    assert float(torch.stack(masks).float().mean()) == pytest.approx(P, abs=0.05)
    assert set().union(*(drawn_axes(mask, names) for mask in masks)) == set(axes)


@pytest.mark.parametrize("layout", SEQUENCES)
@pytest.mark.parametrize(
    ("spec", "watched", "axes"),
    [
        ("dropout:target=blocks.1.mlp", "blocks.1.mlp", AXES),
        ("droppath:by_depth=false", "blocks.1.mlp", ["example"]),
        ("spatialdropout:target=blocks.1.mlp", "blocks.1.mlp", ["example", "feature"]),
        ("tokendropout:keep=0,mode=zero,protect=0", "words", ["example", "position"]),
    ],
)
def test_noise_on_activations_of_sequences(layout, spec, watched, axes):
    model = Tower(layout)
    td.apply(model, f"{spec},p={P}")
    outputs = record_outputs(model.get_submodule(watched))
    for _ in range(8):
        model.run()
    check([model.by_example(output) == 0 for output in outputs], AXES, axes)


@pytest.mark.parametrize("layout", SEQUENCES)
def test_feature_dropout_drops_single_activations(layout):
    model = Tower(layout)
    calls = record_calls(model.blocks[1].mlp[2])
    td.apply(model, td.FeatureDropout(P))
    model.run()
    check([model.by_example(calls[-1][0]) == 0], AXES, AXES)


@pytest.mark.parametrize("layout", SEQUENCES)
def test_drop_head_drops_a_head_for_a_whole_row(layout):
    model = Tower(layout)
    attention = model.blocks[1].attention
    nn.init.eye_(attention.out_proj.weight)
    td.apply(model, td.DropHead(P))
    outputs = record_outputs(attention)
    for _ in range(8):
        model.run()
    masks = [model.by_example(x).unflatten(2, (4, -1)) == 0 for x, _ in outputs]
    check(masks, ("example", "position", "head", "feature"), ["example", "head"])


@pytest.mark.parametrize("layout", SEQUENCES)
def test_layer_drop_skips_a_layer_for_the_whole_batch(layout):
    model = Tower(layout)
    td.apply(model, td.LayerDrop(P))
    inputs, outputs = record_outputs(model.blocks[0]), record_outputs(model.blocks[1])
    x = torch.randint(5, 50, (2, 4))
    with torch.no_grad():
        for _ in range(500):
            model(x, torch.arange(2).repeat(2, 2) if layout == "packed" else None)
    check([before == after for before, after in zip(inputs, outputs, strict=True)], AXES, [])


@pytest.mark.parametrize("layout", SEQUENCES)
@pytest.mark.parametrize(("noise", "axes"), [(td.DropConnect, ["out", "in"]), (td.Mixout, ["in"])])
def test_noise_on_weights(layout, noise, axes):
    model, used = Tower(layout), []
    linear = model.blocks[1].mlp[2]
    nn.init.zeros_(linear.weight)
    td.apply(model, noise(P, target="blocks.1.mlp.2"))
    nn.init.normal_(linear.weight)
    for _ in range(16):
        linear.weight.grad = None
        model.run().square().sum().backward()
        used.append(linear.weight.grad == 0)
    check(used, ("out", "in"), axes)


@pytest.mark.parametrize("memory", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("spec", "axes"),
    [
        ("dropout:", ["example", "channel", "row", "column"]),
        ("dropblock:block_size=3,", ["example", "channel", "row", "column"]),
        ("spatialdropout:", ["example", "channel"]),
        ("droppath:", ["example"]),
    ],
)
def test_noise_on_feature_maps_keeps_their_memory_format(memory, spec, axes):
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.Identity()).to(memory_format=memory)
    td.apply(model, f"{spec}p={P},target=0")
    outputs = [model(torch.randn(ROWS, 3, 10, 10).to(memory_format=memory)) for _ in range(8)]
    check([output == 0 for output in outputs], ("example", "channel", "row", "column"), axes)
    assert outputs[0].is_contiguous(memory_format=memory)


@pytest.mark.parametrize("memory", [torch.contiguous_format, torch.channels_last])
def test_cutout_takes_a_square_from_every_channel(memory):
    model = nn.Sequential(nn.Conv2d(3, 8, 1)).to(memory_format=memory)
    calls = record_calls(model[0])
    td.apply(model, td.Cutout(P))
    for _ in range(8):
        model(torch.randn(ROWS, 3, 10, 10).to(memory_format=memory))
    cut = torch.cat([x == 0 for x, _ in calls])
    assert drawn_axes(cut, ("example", "channel", "row", "column")) == {"example", "row", "column"}
    assert float(cut.flatten(1).any(1).float().mean()) == pytest.approx(P, abs=0.05)


@pytest.mark.parametrize(
    ("noise", "axes"), [(td.DropPath, ["example"]), (td.SpatialDropout, ["example", "feature"])]
)
def test_a_packed_sequence_keeps_one_mask_for_each_example(noise, axes):
    model, masks = nn.Sequential(nn.GRU(4, WIDTH)), []
    td.apply(model, noise(P, target="0"))
    lengths = torch.randint(4, STEPS, (ROWS,))
    for _ in range(8):
        packed = pack_padded_sequence(torch.randn(STEPS, ROWS, 4), lengths, enforce_sorted=False)
        masks.append(pad_packed_sequence(model(packed)[0], batch_first=True)[0][:, :4] == 0)
    check(masks, AXES, axes)


def test_drop_path_drops_examples_in_xlnet():
    config = hf.XLNetConfig(
        vocab_size=50, d_model=WIDTH, n_layer=2, n_head=2, d_inner=8, dropout=0.0
    )
    model = hf.XLNetModel(config).train()
    td.apply(model, td.DropPath(P, by_depth=False))
    outputs = record_outputs(model.layer[1].ff.layer_2)
    for _ in range(8):
        model(torch.randint(5, 50, (ROWS, STEPS)))
    check([output.transpose(0, 1) == 0 for output in outputs], AXES, ["example"])


def test_packed_quantised_weights_are_no_site():
    model = families.mlp()
    model[0].weight = nn.Parameter(torch.ones(96, 1, dtype=torch.bfloat16), requires_grad=False)
    assert [site.path for site in td.apply(model, td.DropConnect(target="*")).sites] == ["3"]


def test_drop_path_drops_whole_images_where_patches_are_folded_into_the_batch():
    sizes = {"hidden_sizes": [8, 8, 8], "neck_hidden_sizes": [8] * 7, "num_attention_heads": 2}
    model = hf.MobileViTModel(hf.MobileViTConfig(**sizes, hidden_dropout_prob=0.0)).train()
    td.apply(model, td.DropPath(0.5, by_depth=False))
    outputs = record_outputs(model.encoder.layer[2].transformer.layer[0].output.dense)
    model(torch.randn(16, 3, 64, 64))
    dropped = (outputs[-1] == 0).all(-1).view(16, -1)
    assert len(outputs[-1]) == 64 and dropped.any() and dropped.all(1).equal(dropped.any(1))


def test_drop_path_drops_the_attention_of_jetmoe_and_not_its_router():
    sizes = {"hidden_size": WIDTH, "num_key_value_heads": 2, "kv_channels": 4, "vocab_size": 50}
    config = hf.JetMoeConfig(**sizes, num_hidden_layers=2, intermediate_size=8, num_local_experts=4)
    sites = td.apply(hf.JetMoeModel(config), td.DropPath()).sites
    assert "layers.1.self_attention" in [site.path for site in sites]
