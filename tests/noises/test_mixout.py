import copy

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from transformers.pytorch_utils import Conv1D

import torchdrop as td
from tests import families
from tests.helpers import assert_same, step


def moved(layer, spec):
    """A layer under the method, with its weight at the start and after some training."""
    model, start = nn.Sequential(layer), layer.weight.detach().clone()
    handle = td.apply(model, spec)
    model(
        torch.zeros(1, len(start) if isinstance(layer, Conv1D) else start.shape[1])
    ).sum().backward()
    model.zero_grad()
    with torch.no_grad():
        layer.weight += 1 + torch.rand_like(start)
        layer.bias.zero_()
    return model, handle, start


@given(p=st.floats(0.1, 0.9), transposed=st.booleans())
def test_each_input_column_is_its_start_or_its_scaled_change(p, transposed):
    layer = Conv1D(5, 1000) if transposed else nn.Linear(1000, 5)
    model, _, start = moved(layer, td.Mixout(p))
    used = model(torch.eye(1000))  # one row for each input column
    w, w0 = (x if transposed else x.T for x in (layer.weight, start))
    mask = (used - w0).abs().amax(1, keepdim=True) > 0.5
    assert_same(used, w0 + mask * (w - w0) / (1 - p))
    assert 1 - mask.float().mean().item() == pytest.approx(p, abs=0.06)
    used.sum().backward()
    gradient = layer.weight.grad if transposed else layer.weight.grad.T
    assert_same(gradient, (mask / (1 - p)).expand_as(w))


def test_the_start_stays_through_a_new_module_a_cast_and_a_loaded_state():
    model, handle, start = moved(nn.Linear(40, 3), "mixout:p=0.5")
    model.append(nn.Identity()).double()
    handle.load_state_dict(handle.state_dict())
    used = model(torch.eye(40).double())
    assert 5 < used.isclose(start.T.double()).all(1).sum() < 35
    assert "sites" not in handle.state_dict()


def test_frozen_weights_are_not_copied_until_they_train():
    model = nn.Sequential(nn.Linear(40, 40).requires_grad_(False), nn.Linear(40, 3))
    td.apply(model, td.Mixout(0.5), loss_fn=F.cross_entropy)
    x, labels = torch.randn(4, 40), torch.arange(4) % 3
    model(x, labels=labels)
    memories = td.handle_of(model)._state.site_memory.values()
    assert sum(torch.is_tensor(kept) for memory in memories for kept in memory.values()) == 1
    model[0].requires_grad_(True)
    model(x, labels=labels).loss.backward()
    assert 5 < model[0].weight.grad.eq(0).all(0).sum() < 35


def test_a_resumed_model_trains_alike_if_the_method_is_applied_before_the_weights_are_loaded():
    model, batch = families.build("bert"), families.batch("bert")
    resumed = copy.deepcopy(model)
    td.apply(model, "mixout")
    step(model, batch)
    torch.optim.SGD(model.parameters(), 0.1).step()
    td.apply(resumed, "mixout:anchor=applied")
    resumed.load_state_dict(model.state_dict())
    torch.testing.assert_close(step(resumed, batch), step(model, batch), rtol=0, atol=0)


@pytest.mark.parametrize("looks_first", [False, True])
@pytest.mark.parametrize("way", ["load", "assign", "copy", "one part", "from meta"])
def test_the_anchor_is_the_weights_that_replaced_those_at_apply(way, looks_first):
    def build():
        return nn.Sequential(nn.Linear(40, 40), nn.Tanh(), nn.Linear(40, 8))

    pretrained, x = build(), torch.randn(4, 40)
    with torch.device("meta" if way == "from meta" else "cpu"):
        model = build()
    td.apply(model, td.Mixout(0.5))
    if looks_first and way != "from meta":
        model(x)
    if way == "copy":
        for ours, theirs in zip(model.parameters(), pretrained.parameters(), strict=True):
            ours.data.copy_(theirs)
    elif way == "one part":
        model[0].load_state_dict(pretrained[0].state_dict())
        pretrained[2].load_state_dict(model[2].state_dict())
    else:
        model.load_state_dict(copy.deepcopy(pretrained.state_dict()), assign=way != "load")
    assert_same(model(x), pretrained(x))
    model(x).sum().backward()
    torch.optim.SGD(model.parameters(), 1.0).step()
    seen = []
    model[0].register_forward_hook(lambda _m, _x, y: seen.append(y - model[0].bias))
    model(torch.eye(40))
    assert 5 < seen[0].isclose(pretrained[0].weight.T, atol=1e-5).all(1).sum() < 35


def test_a_handles_state_keeps_the_anchor_however_far_training_went():
    model, handle, start = moved(nn.Linear(40, 3), "mixout:p=0.5")
    resumed = nn.Sequential(nn.Linear(40, 3))
    resumed[0].weight.data = start.clone()
    td.apply(resumed, "mixout:p=0.5").load_state_dict(handle.state_dict())
    nn.init.normal_(model[0].weight)
    resumed.load_state_dict(model.state_dict())
    assert 5 < resumed(torch.eye(40)).isclose(start.T).all(1).sum() < 35


def test_a_fine_tuned_checkpoint_may_be_a_new_start_or_a_resume_so_it_is_asked_about():
    tuned, x = nn.Sequential(nn.Linear(40, 40)), torch.randn(4, 40)
    model = copy.deepcopy(tuned)
    tuned[0].weight.data += 0.01 * torch.randn(40, 40)
    for spec in ("mixout", "mixout:anchor=loaded"):
        td.apply(twin := copy.deepcopy(model), spec)
        twin.load_state_dict(tuned.state_dict())
        if spec == "mixout":
            with pytest.raises(td.TorchdropError, match=r"anchor='applied'.*anchor='loaded'"):
                twin(x)
    assert_same(twin(x), tuned(x))


def test_a_trainer_resumes_exactly_without_a_callback(tmp_path):
    batch = families.batch("bert")
    rows = [{name: values[i] for name, values in batch.items()} for i in range(4)]
    args = hf.TrainingArguments(
        tmp_path, max_steps=2, save_steps=1, learning_rate=0.01, use_cpu=True
    )
    models = [families.build("bert") for _ in range(2)]
    for model, checkpoint in zip(models, (None, str(tmp_path / "checkpoint-1")), strict=True):
        td.apply(model, "mixout")
        hf.Trainer(model, args, train_dataset=rows).train(checkpoint)
    assert_same(*(model.state_dict() for model in models))
