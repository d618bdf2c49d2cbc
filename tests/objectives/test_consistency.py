import json

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st

import torchdrop as td
from tests import families
from tests.helpers import assert_same, gradients, record_outputs

X, LABELS = torch.linspace(-2, 2, 48).view(8, 6).sin() * 3, torch.tensor([0, 1, 2] + [-100] * 5)


def divergence(probabilities, logits, temperature):
    q = probabilities ** (1 / temperature)
    q = q / q.sum(-1, keepdim=True)
    return (q * (q.log() - logits.log_softmax(-1))).sum(-1)


@given(
    weight=st.floats(0.1, 3),
    temperature=st.floats(0.3, 1),
    threshold=st.sampled_from([0, 0.4, 1]),
    align=st.booleans(),
)
def test_the_loss_and_its_gradient_follow_the_formula(weight, temperature, threshold, align):
    torch.manual_seed(0)
    model = families.mlp(0.3)
    method = td.Consistency(
        weight=weight, temperature=temperature, threshold=threshold, align=align
    )
    td.apply(model, method, loss_fn=F.cross_entropy)
    passes, mean = record_outputs(model[-1]), torch.full((3,), 1 / 3)
    for _ in range(2):
        loss = model(X, labels=LABELS).loss
        dense, sub = passes[-2:]
        p = dense[3:].softmax(-1)
        if align:
            mean = 0.98 * mean + 0.02 * p.mean(0)
            p = F.normalize(p / mean, p=1, dim=-1)
        kept = divergence(p, sub[3:], temperature) * (p.amax(-1) >= threshold)
        expected = F.cross_entropy(sub[:3], LABELS[:3]) + weight * kept.mean()
        assert not dense.requires_grad
        assert_same(loss, expected)
        assert_same(*(torch.autograd.grad(x, sub, retain_graph=True) for x in (loss, expected)))


def test_tokens_count_in_unlabelled_rows_only_and_padding_never():
    model = hf.BertForTokenClassification(families.build("bert").config)
    ids, mask = torch.randint(3, 60, (3, 5)), torch.tensor([[1] * 5, [1] * 5, [1, 1, 0, 0, 0]])
    labels = torch.tensor([[0, -100, 1, 2, -100], [-100] * 5, [-100] * 5])
    handle, passes = td.apply(model, td.Consistency()), record_outputs(model.classifier)
    model(ids, mask, labels=labels)
    each = divergence(passes[0].softmax(-1), passes[1], 0.5)
    expected = torch.cat([each[1], each[2, :2]]).mean()
    assert handle.metrics["regularizer"] == pytest.approx(expected.item(), abs=1e-5)


def test_a_batch_without_any_label_trains():
    model, batch = families.build("bert"), families.batch("bert")
    handle = td.apply(model, td.Consistency())
    loss = model(**batch | {"labels": torch.full((4,), -100)}).loss
    assert loss.item() == handle.metrics["regularizer"] > 0
    assert all(g.isfinite().all() for g in gradients(model, loss).values())


def test_the_running_mean_resumes():
    models = [families.mlp(0.3), families.mlp(0.3)]
    models[1].load_state_dict(models[0].state_dict())
    first, second = (td.apply(m, "consistency:align=true", loss_fn=F.cross_entropy) for m in models)
    models[0](X, labels=LABELS)
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    losses = [(torch.manual_seed(0), model(X, labels=LABELS).loss)[1] for model in models]
    assert losses[0] == losses[1]


def test_it_warns_if_no_row_is_ever_unlabelled_and_refuses_regression():
    model = families.mlp(0.3)
    handle = td.apply(model, td.Consistency(), loss_fn=F.cross_entropy)
    with handle, pytest.warns(td.TorchdropWarning, match="no unlabelled row"):
        for _ in range(20):
            model(X, labels=LABELS.clamp(min=0))
    td.apply(model, td.Consistency(), loss_fn=F.mse_loss)
    with pytest.raises(td.TorchdropError, match="one label for each row"):
        model(X, labels=X[:, :3])
