import pytest
import torch
from torch.nn import functional as F

from torchdrop.tasks.common.labelled.heads import ClassificationHead, RegressionHead


def test_the_balanced_loss_is_the_mean_of_each_class_mean():
    logits, labels = torch.randn(4, 2), torch.tensor([0, 0, 0, 1])
    expected = (
        F.cross_entropy(logits[:3], labels[:3]) + F.cross_entropy(logits[3:], labels[3:])
    ) / 2
    loss_fn = ClassificationHead(["a", "b"]).loss_fn(
        ["a", "a", "a", "b"], balanced=True, smoothing=0
    )
    assert loss_fn(logits, labels) == pytest.approx(expected)
    one_by_one = sum(loss_fn(logits[i : i + 1], labels[i : i + 1]) for i in range(4)) / 4
    assert one_by_one == pytest.approx(expected)


@pytest.mark.parametrize("bias", [True, False])
def test_a_finished_head_answers_in_the_users_units(bias):
    prices, head = [100.0, 300.0, 800.0], torch.nn.Linear(1, 1, bias=bias)
    numbers = RegressionHead(prices)
    numbers.initialise(head)
    torch.nn.init.ones_(head.weight)
    standard = torch.tensor(numbers.encode(prices))
    assert standard.square().mean() == pytest.approx(1)
    numbers.finish(head)
    assert head(standard[:, None]).ravel().tolist() == pytest.approx(prices)
