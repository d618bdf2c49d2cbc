import copy

import pytest
import torch
import torch.nn.functional as F
import torchvision
import transformers as hf
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchdrop as td
from tests import families
from tests.helpers import assert_same, gradients, snapshot, step


class HardCoded(nn.Module):
    def __init__(self, checkpointed=None):
        super().__init__()
        self.first, self.last = nn.Linear(6, 32), nn.Linear(32, 3)
        self.checkpointed = checkpointed

    def hidden(self, x):
        return F.dropout(self.first(x), 0.5, self.training).tanh()

    def forward(self, x):
        if self.checkpointed is None:
            return self.last(F.dropout(self.hidden(x), 0.2, self.training))
        hidden = checkpoint(self.hidden, x, use_reentrant=self.checkpointed)
        return self.last(F.dropout(hidden, 0.2, self.training))


def _speech():
    config = hf.Wav2Vec2Config(
        **{"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2},
        **{"conv_dim": [8], "conv_stride": [4], "conv_kernel": [4], "intermediate_size": 16},
        **{"num_conv_pos_embedding_groups": 2, "mask_time_prob": 0.5, "layerdrop": 0.5},
    )
    return hf.Wav2Vec2ForSequenceClassification(config), (torch.randn(2, 200),)


OWN_NOISE = {
    "multi-head attention": lambda: (
        nn.TransformerEncoderLayer(8, 2, 16, dropout=0.5),
        (torch.randn(5, 2, 8),),
    ),
    "lstm": lambda: (nn.LSTM(4, 8, num_layers=2, dropout=0.5), (torch.randn(5, 2, 4),)),
    "drop path": lambda: (
        nn.Sequential(nn.Linear(4, 4), torchvision.ops.StochasticDepth(0.5, "row"), nn.RReLU()),
        (torch.randn(16, 4),),
    ),
    "hard-coded": lambda: (HardCoded(), (torch.randn(4, 6),)),
    "spec augment": _speech,
}


@pytest.mark.parametrize("family", families.TRANSFORMERS)
def test_dense_pass_draws_no_random_number(family):
    model, batch = families.build(family, dropout=0.3), families.batch(family)
    handle = td.apply(model, td.UniDrop(), td.MoReDrop())
    before = torch.get_rng_state()
    if family == "bart" and not hasattr(hf.PreTrainedModel, "activation_checkpointing_disable"):
        # Older transformers draws the number for BART's own layer drop even at rate 0.
        for _ in range(2 * families.LAYERS):
            torch.rand([])
        expected_state = torch.get_rng_state()
        torch.set_rng_state(before)
        before = expected_state
    with handle.dense():
        dense = model(**batch)
    assert torch.equal(torch.get_rng_state(), before)
    trained = model(**batch)
    expected = model.eval()(**batch)
    assert_same(dense.loss, expected.loss)
    assert_same(trained.logits, expected.logits)


@pytest.mark.parametrize("name", OWN_NOISE)
def test_noise_that_is_no_dropout_module_is_off_too(name):
    def run():
        output = model(*inputs)
        return output if isinstance(output, torch.Tensor) else output[0]

    model, inputs = OWN_NOISE[name]()
    model.eval()
    expected = run()
    model.train()
    assert not torch.allclose(run(), expected)
    td.apply(model, "none")
    assert_same(run(), expected)


def test_sampling_that_cannot_be_turned_off_gets_one_warning():
    model = families.mlp(0.1)
    handle = td.apply(model, td.MoReDrop())
    with pytest.warns(td.TorchdropWarning, match="drew random numbers") as caught:
        for _ in range(3):
            handle.loss(lambda: model(torch.randn(4, 6)).sum())
    assert len(caught) == 1


def test_only_the_noise_is_off():
    model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 3))
    x = torch.randn(16, 6)
    expected = model[3](F.batch_norm(model[0](x), None, None, training=True))
    td.apply(model, td.MoReDrop(), loss_fn=F.cross_entropy)
    assert_same(model(x, labels=torch.zeros(16, dtype=torch.long)).logits, expected)


def test_checkpointing_stays_on_in_the_dense_pass():
    model = families.build("bert")
    model.activation_checkpointing_enable()
    calls = []
    model.bert.encoder.layer[0].intermediate.register_forward_pre_hook(lambda *_: calls.append(1))
    td.apply(model, "none")
    step(model, families.batch("bert"))
    assert len(calls) == 2


@pytest.mark.parametrize("norm", [nn.BatchNorm1d, nn.InstanceNorm1d])
@pytest.mark.parametrize("spec", ["moredrop", "moredrop:stop_gradient=true", "moredropl", "rdrop"])
def test_running_statistics_move_once_and_from_the_dense_pass(norm, spec):
    layers = (nn.Dropout(0.5), nn.Conv1d(2, 4, 1), norm(4, track_running_stats=True), nn.Flatten())
    model, x = nn.Sequential(*layers, nn.Linear(20, 3)), torch.randn(8, 2, 5)
    reference = copy.deepcopy(model)
    with td.apply(reference, "dropout:p=0.5" if spec == "rdrop" else "none"):
        torch.manual_seed(1)
        reference(x)
    td.apply(model, spec, loss_fn=F.cross_entropy)
    torch.manual_seed(1)
    model(x, labels=torch.zeros(8, dtype=torch.long)).loss.backward()
    assert model[2].running_mean.any()
    assert_same(model.state_dict(), reference.state_dict())


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("spec", ["moredrop", "dropout:p=0.3+rdrop"])
def test_a_checkpoint_recomputes_hard_coded_dropout_as_it_was(reentrant, spec):
    x, y, results = torch.randn(4, 6, requires_grad=True), torch.tensor([0, 1, 2, 0]), []
    for checkpointed in (None, reentrant):
        torch.manual_seed(0)
        model = HardCoded(checkpointed)
        td.apply(model, spec, loss_fn=F.cross_entropy)
        results.append(step(model, {"x": x, "labels": y}))
    assert_same(*results)


@pytest.mark.parametrize("reentrant", [False, True])
def test_torchs_checkpoint_around_whole_layers_changes_no_gradient(reentrant):
    from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as wrapping

    batch, results = families.batch("vit"), []
    kind = wrapping.CheckpointImpl.REENTRANT if reentrant else wrapping.CheckpointImpl.NO_REENTRANT
    for wrap in (lambda layer: layer, lambda layer: wrapping.checkpoint_wrapper(layer, kind)):
        model = families.build("vit")
        model.vit.layers = nn.ModuleList(map(wrap, model.vit.layers))
        td.apply(model, td.UniDrop(structure=0.5), td.MoReDrop())
        results.append([list(step(model, batch, seed)[1].values()) for seed in range(3)])
    assert_same(*results)


def test_a_pass_without_gradients_first_loses_none_under_autocast():
    class SubFirst(td.Objective):
        def plan(self):
            return [td.Pass(noisy=True, grad=False), td.Pass(noisy=False)]

        def loss(self, sub, dense):
            return dense.loss + torch.tanh(sub.loss - dense.loss)

    model = families.build("bert")
    td.apply(model, SubFirst())
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(**families.batch("bert")).loss
    assert gradients(model, loss).keys() == dict(model.named_parameters()).keys()


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("when", ["first pass", "second pass", "backward"])
def test_the_model_recovers_from_an_error_in_a_step(error, when):
    model, batch = families.build("bart"), families.batch("bart")
    model(**batch)
    before = snapshot(model)
    handle = td.apply(model, td.UniDrop(), td.MoReDrop())
    expected, calls = step(model, batch), []

    def fail(*_):
        raise error

    def sabotage(_module, _args, output):
        calls.append(1)
        if when == "backward":
            output.register_hook(fail)
        elif len(calls) == (1 if when == "first pass" else 2):
            fail()

    with model.lm_head.register_forward_hook(sabotage), pytest.raises(error):
        step(model, batch)
    assert_same(step(model, batch), expected)
    handle.remove()
    assert snapshot(model) == before
