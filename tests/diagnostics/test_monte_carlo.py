import copy
import math

import pytest
import torch
from torch import nn

import torchdrop as td
from tests import families
from tests.helpers import assert_same, record_outputs, snapshot


@pytest.mark.parametrize("applied", [False, True])
def test_predictions_are_the_statistics_of_the_samples(applied):
    model, batch = families.build("bert", dropout=0.3), families.batch("bert")
    if applied:
        td.apply(model, td.UniDrop(), td.MoReDrop())
    logits = record_outputs(model.classifier)
    prediction = td.mc_predict(model, batch, samples=7)
    samples = torch.stack(logits).softmax(-1)
    mean = samples.mean(0)
    assert len(samples) == 7
    assert prediction.std.min() > 0
    assert_same(
        vars(prediction),
        {"mean": mean, "std": samples.std(0), "entropy": -(mean * mean.log()).sum(-1)},
    )


def test_regression_and_multi_label_outputs_are_not_put_through_a_softmax():
    model = families.build("bert", num_labels=1)
    logits = record_outputs(model.classifier)
    prediction = td.mc_predict(model, families.batch("bert") | {"labels": None})
    assert_same(prediction.mean, torch.stack(logits).mean(0))
    assert_same(prediction.entropy, 0.5 * (2 * math.pi * math.e * prediction.std[:, 0] ** 2).log())
    model = families.build("bert", problem_type="multi_label_classification")
    logits = record_outputs(model.classifier)
    prediction = td.mc_predict(model, families.batch("bert") | {"labels": None})
    assert_same(prediction.mean, torch.stack(logits).sigmoid().mean(0))


@pytest.mark.parametrize("training", [False, True])
def test_only_the_noise_is_on_and_the_model_is_left_as_it_was(training):
    model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 3))
    x = torch.randn(16, 6)
    expected = model.eval()[:2](x)
    normalised = record_outputs(model[1])
    before, weights = snapshot(model.train(training)), copy.deepcopy(model.state_dict())
    assert td.mc_predict(model, x).std.min() > 0
    assert_same(normalised[-1], expected)
    assert snapshot(model) == before
    assert_same(model.state_dict(), weights)


@pytest.mark.parametrize("family", families.TRANSFORMERS)
def test_noisy_in_eval_mode_is_the_noise_of_training(family):
    model, batch = families.build(family), families.batch(family)
    handle = td.apply(model, td.UniDrop())
    torch.manual_seed(1)
    expected = model(**batch).logits
    torch.manual_seed(1)
    model.eval()
    with handle.noisy():
        assert_same(model(**batch).logits, expected)
    assert not any(module.training for module in model.modules())


def test_shift_is_the_mean_over_masks_less_the_dense_logits():
    model, batch = families.build("vit"), families.batch("vit")
    dense = model.eval()(**batch).logits
    logits = record_outputs(model.classifier)
    actual = td.shift(model, batch, samples=5)
    assert_same(actual, torch.stack(logits[-5:]).mean(0) - dense)
    assert actual.abs().max() > 1e-3


@pytest.mark.parametrize("function", [td.mc_predict, td.shift])
def test_a_model_with_no_noise_is_refused(function):
    with pytest.raises(td.TorchdropError, match="Nothing drops"):
        function(families.mlp(), torch.randn(2, 6))


@pytest.mark.parametrize(
    ("finish", "kind"), [(nn.Softmax(-1), "classification"), (nn.Sigmoid(), "multilabel")]
)
def test_probabilities_are_not_taken_for_logits(finish, kind):
    plain, x, found = families.mlp(0.3), torch.randn(8, 6), []
    for model in (plain, nn.Sequential(*plain, finish)):
        torch.manual_seed(0)
        found.append(vars(td.mc_predict(model, x, samples=5, kind=kind)))
    assert_same(*found)


def test_a_sigmoid_in_the_models_own_code_is_not_applied_twice():
    class Own(nn.Sequential):
        def forward(self, x):
            return torch.sigmoid(super().forward(x))

    plain, x, found = families.mlp(0.3), torch.randn(8, 6), []
    for model in (plain, Own(*plain)):
        torch.manual_seed(0)
        found.append(vars(td.mc_predict(model, x, samples=5, kind="multilabel")))
    assert_same(*found)
