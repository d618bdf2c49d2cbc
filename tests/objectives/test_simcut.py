import pytest
import torch
import torch.nn.functional as F

import torchdrop as td
from tests import families
from tests.helpers import assert_same, gradients, record_outputs


@pytest.mark.parametrize("family", ["bert", "llama", "bart"])
def test_loss_and_gradients_are_the_papers(family):
    model, batch = families.build(family), families.batch(family)
    head = record_outputs(model.classifier if family == "bert" else model.lm_head)
    td.apply(model, td.SimCut(0.3, weight=2))
    loss = model(**batch).loss
    labels = batch["labels"]
    if family == "llama":
        labels = F.pad(labels[:, 1:], (0, 1), value=-100)
    whole, cut = (logits[labels != -100].log_softmax(-1) for logits in head)
    kl = (whole.exp() * (whole - cut)).sum(-1).mean()
    expected = F.nll_loss(whole, labels[labels != -100]) + 2 * kl
    parameters = list(model.parameters())
    wanted = torch.autograd.grad(loss, parameters, retain_graph=True)
    assert_same(loss, expected)
    assert_same(torch.autograd.grad(expected, parameters), wanted)
    assert td.handle_of(model).metrics["regularizer"] == pytest.approx(2 * kl.item(), abs=1e-5)


@pytest.mark.parametrize("others", [[], [td.TokenDropout(0.1, mode="zero", keep=1)]])
def test_only_the_second_pass_zeroes_tokens_and_on_both_sides(others):
    model, batch = families.build("bart"), families.batch("bart", size=256)
    sides = [record_outputs(x.embed_tokens) for x in (model.model.encoder, model.model.decoder)]
    td.apply(model, *others, td.SimCut(0.25))
    gradients(model, model(**batch).loss)
    for whole, cut in sides:
        words = slice(2, 4)  # which are special tokens in no row
        assert whole[:, words].any(-1).all()
        assert (~cut[:, words].any(-1)).float().mean() == pytest.approx(0.25, abs=0.06)


def test_a_model_without_tokens_is_refused():
    with pytest.raises(td.TorchdropError, match="SimCut found no token or patch embedding"):
        td.apply(families.mlp(0.1), td.SimCut())


def test_target_names_the_embedding_that_is_not_found():
    class TwoTables(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.letters, self.places = torch.nn.Embedding(9, 8), torch.nn.Embedding(9, 8)
            self.guess = torch.nn.Linear(8, 2)

        def forward(self, ids):
            return self.guess((self.letters(ids) + self.places(ids)).mean(1))

    model = TwoTables()
    with pytest.raises(td.TorchdropError, match=r"SimCut\(target="):
        td.apply(model, td.SimCut(), loss_fn=F.cross_entropy)
    handle = td.apply(model, "simcut:p=0.5,target=letters", loss_fn=F.cross_entropy)
    model(torch.randint(9, (4, 6)), labels=torch.arange(4) % 2)
    assert [site.path for site in handle.sites] == ["letters"]
    assert handle.metrics["regularizer"] > 0
