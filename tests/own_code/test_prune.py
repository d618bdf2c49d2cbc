"""``td.prune`` keeps a layer with what belongs to it, or refuses."""

import pytest
import torch
import transformers as hf
from torch import nn

import torchdrop as td
from tests import families
from tests.helpers import assert_same

X = torch.randn(3, 4)


class Block(nn.Module):
    def __init__(self, depth=None, inner=nn.Tanh):
        super().__init__()
        self.depth, self.f = depth, nn.Sequential(nn.Linear(4, 4), inner(), nn.Linear(4, 4))

    def forward(self, x):
        return x + self.f(x) / (1 + (self.depth or 0))


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Block() for _ in range(4))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


class Zipped(Plain):
    def __init__(self):
        super().__init__()
        self.extras = nn.ModuleList(nn.Linear(4, 4) for _ in range(4))
        self.gates = nn.Parameter(torch.arange(4.0) + 1)

    def forward(self, x):
        for layer, extra, gate in zip(self.layers, self.extras, self.gates, strict=False):
            x = gate * layer(extra(x))
        return x


class Tapped(Plain):
    def __init__(self, taps):
        super().__init__()
        self.taps = taps

    def forward(self, x):
        outputs = [x := layer(x) for layer in self.layers]
        return outputs[self.taps] if type(self.taps) is int else sum(outputs[i] for i in self.taps)


class Literal(Plain):
    def forward(self, x):
        for i, layer in enumerate(self.layers):
            x = layer(x).flip(1) if i == 1 else layer(x)
        return x


class Counted(Plain):
    def forward(self, x):
        for i in range(len(self.layers)):
            x = self.layers[i](x)
        return x


class Sliced(Plain):
    def forward(self, x):
        for layer in self.layers[:3]:
            x = layer(x)
        return x


class Collected(Plain):
    def forward(self, x):
        outputs = []
        for layer in self.layers:
            outputs.append(x := layer(x))
        return x + outputs[1]


class Joined(Plain):
    def forward(self, x):
        return torch.cat([x := layer(x) for layer in self.layers], 1)


class Averaged(Plain):
    def __init__(self):
        super().__init__()
        self.settings = {"size": 4}

    def forward(self, x):
        return sum(layer(x) for layer in self.layers) / self.settings["size"]


class OnBert(nn.Module):
    def __init__(self):
        super().__init__()
        self.bert = families.build("bert", num_hidden_layers=4).bert

    def forward(self, ids):
        return self.bert(ids, output_hidden_states=True).hidden_states[3]


@pytest.mark.parametrize("build", [Plain, Counted])
def test_a_loop_that_only_runs_each_layer_is_pruned_without_a_question(build):
    model = build()
    model.layers[0].penalty = model(X).sum()  # as a pass may leave behind
    assert_same(td.prune(model)(X), model.layers[2](model.layers[0](X)))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (Zipped, "'extras' has about one item for each layer, and 'gates'"),
        (lambda: Tapped([1, 2]), "'taps' may name layers"),
        (lambda: Tapped(2), "'taps' may name layers"),
        *(
            (build, "may use the layers' positions")
            for build in (Literal, Sliced, Collected, Joined, OnBert)
        ),
        (Averaged, "'settings.size' may be the number of layers"),
        (lambda: nn.Sequential(*map(Block, range(4))), "each layer holds its position in 'depth'"),
    ],
)
def test_what_may_depend_on_positions_is_refused(build, message):
    with pytest.raises(td.TorchdropError, match=rf"keep the layers \[0, 2\].*{message}.*along="):
        td.prune(build())


def test_lists_and_tensors_go_along_with_their_layers():
    model = Zipped()
    small, first = td.prune(model, along=["extras", "gates"]), model.layers[0](model.extras[0](X))
    assert_same(small(X), 3 * model.layers[2](model.extras[2](first)))
    assert isinstance(small.gates, nn.Parameter)


@pytest.mark.parametrize(("taps", "mended"), [(2, 1), (3, 1), ([1, 2], [0, 1]), ((0, 3), (0, 1))])
def test_an_index_moves_to_the_last_layer_up_to_it_that_stays(taps, mended):
    assert td.prune(Tapped(taps), along="taps").taps == mended


def test_a_layers_own_position_is_renumbered_or_left_as_asked():
    model = nn.Sequential(*map(Block, range(4)))
    assert [layer.depth for layer in td.prune(model, along="depth")] == [0, 1]
    assert_same(td.prune(model, along=[])(X), model[2](model[0](X)))


def test_along_must_name_something_that_can_go_along():
    with pytest.raises(td.TorchdropError, match=r"no attribute.*Did you mean 'extras'"):
        td.prune(Zipped(), along="extra")
    with pytest.raises(td.TorchdropError, match="cannot take 'taps' along"):
        td.prune(Tapped("all"), along="taps")


def test_each_kind_of_layer_keeps_its_share():
    model = nn.Sequential(*(Block(inner=kind) for kind in (nn.Tanh, nn.ReLU) * 4))
    assert [type(layer.f[1]) for layer in td.prune(model)] == [nn.Tanh, nn.ReLU] * 2


def test_whispers_alignment_heads_are_refused_or_follow_their_layers():
    sizes = {f"{side}_{k}": v for side in ("encoder", "decoder") for k, v in
             {"layers": 4, "attention_heads": 2, "ffn_dim": 8}.items()}  # fmt: skip
    ids = {f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")}
    config = hf.WhisperConfig(vocab_size=20, d_model=8, **sizes, **ids, begin_suppress_tokens=None)
    model = hf.WhisperForConditionalGeneration(config)
    model.generation_config.alignment_heads = [[2, 0], [3, 1]]
    with pytest.raises(td.TorchdropError, match=r"'generation_config\.alignment_heads' may name"):
        td.prune(model)
    small = td.prune(model, along="generation_config.alignment_heads")
    assert small.generation_config.alignment_heads == [[1, 0]]


def test_a_configs_indices_of_hidden_states_are_refused():
    sizes = {"hidden_size": 8, "num_hidden_layers": 8, "num_attention_heads": 2}
    config = hf.DPTConfig(**sizes, backbone_out_indices=[1, 3, 5, 7], image_size=32)
    with pytest.raises(td.TorchdropError, match=r"'config\.backbone_out_indices' may name"):
        td.prune(hf.DPTForDepthEstimation(config))


@pytest.mark.parametrize("name", ["bart", "whisper", "wav2vec2", "clip", "modernbert", "convnext"])
def test_other_numbers_in_a_published_config_are_not_taken_for_indices(name):
    with torch.device("meta"):
        model = hf.AutoModel.from_config(hf.AutoConfig.for_model(name))
    assert td.prune(model).num_parameters() < model.num_parameters()
