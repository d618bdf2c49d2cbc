"""Ways of writing a model or a loss that could make a method do the wrong thing in silence."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune

import torchdrop as td
from tests import families
from tests.helpers import assert_same, record_calls, record_outputs, step, zero_share

X, Y = torch.linspace(-2, 2, 48).view(8, 6).sin() * 3, torch.arange(8) % 3


def model_of(forward, **children):
    model = type("Own", (nn.Module,), {"forward": forward})()
    for name, child in children.items():
        model.add_module(name, child)
    return model


def regularizer(model, spec, loss_fn, labels, x=X):
    with td.apply(model, spec, loss_fn=loss_fn) as handle:
        torch.manual_seed(0)
        model(x, labels=labels)
        return handle.metrics["regularizer"]


@pytest.mark.parametrize("p", [1e-9, 0.999999])
def test_layer_drop_refuses_a_block_whose_shortcut_is_outside_it(p):
    class Branch(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(6, 6)

        def forward(self, x):
            return self.linear(x + 1)

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return x

    model = model_of(forward, blocks=nn.ModuleList(Branch() for _ in range(2)))
    td.apply(model, td.LayerDrop(p))
    with pytest.raises(td.TorchdropError, match=r"'blocks\.0'.*is a branch"):
        model(X)


def test_a_last_linear_layer_that_the_loss_ignores_is_reported():
    def forward(self, input_ids, **_):
        return SimpleNamespace(loss=self.bert(input_ids).last_hidden_state[..., 0].square().mean())

    model, batch = model_of(forward, bert=families.build("bert").bert), families.batch("bert")
    with td.apply(model, "moredropl"), pytest.raises(td.TorchdropError, match="not depend on"):
        model(**batch)
    with td.apply(model, "unidrop"), pytest.warns(td.TorchdropWarning, match="bert.pooler.dense"):
        model(**batch)


def test_a_side_output_is_not_taken_for_the_head():
    def forward(self, x, y):
        return {"loss": F.cross_entropy(self.a(x), y), "embedding": self.b(x)}

    model = model_of(forward, a=nn.Linear(6, 3), b=nn.Linear(6, 4))
    handle = td.apply(model, td.MoReDropL(0.5))
    model(X, Y)
    assert [site.path for site in handle.sites] == ["a"]
    assert handle.metrics["gap"] != 0


def test_a_wrapped_causal_model_has_its_labels_shifted():
    def forward(self, input_ids, attention_mask):
        return self.lm(input_ids, attention_mask=attention_mask).logits

    lm, batch = families.build("gpt2", dropout=0), families.batch("gpt2")
    expected, model = lm(**batch).loss, model_of(forward, lm=lm)
    td.apply(model, "default", loss_fn=F.cross_entropy)
    assert_same(model(**batch).loss, expected)


def test_a_scalar_in_a_tuple_is_the_loss_only_if_it_trains_the_head():
    def with_side_term(self, x):
        hidden = self.net[:3](x)
        return self.net[3](hidden), hidden.square().mean()

    def with_accuracy(self, x):
        logits = self.net(x)
        return logits.argmax(1).eq(Y).float().mean(), F.cross_entropy(logits, Y)

    model = model_of(with_side_term, net=families.mlp(0.3))
    with td.apply(model, "moredrop"), pytest.raises(td.TorchdropError, match="no loss"):
        model(X)
    model = model_of(with_accuracy, net=families.mlp(0.3))
    handle = td.apply(model, "moredrop")
    assert model(X)[1].item() == handle.metrics["loss"]


def test_loss_fn_finds_the_logits_in_a_tuple_and_passes_labels_that_are_named():
    def forward(self, x, labels=None):
        features = self.net[:3](x)
        return features, self.net[3](features) - F.one_hot(labels, 3)

    model = model_of(forward, net=families.mlp())
    expected = model(X, Y)
    td.apply(model, td.MoReDrop(0.3), loss_fn=F.cross_entropy)
    output = model(X, Y)
    assert_same((output.logits, output.output), (expected[1], expected))
    with torch.no_grad():
        assert_same(model.eval()(X, Y).loss, F.cross_entropy(expected[1], Y))


TARGETS, ONE_HOT = 50 + X[:, :3], F.one_hot(Y).float()


@pytest.mark.parametrize(
    ("loss_fn", "labels", "like"),
    [
        (lambda a, b: (F.mse_loss(a, b) + 1e-6).sqrt(), TARGETS, F.mse_loss),
        (lambda a, b: (F.mse_loss(a, b) + 1e-6).sqrt(), ONE_HOT, F.mse_loss),
        (F.poisson_nll_loss, TARGETS, F.mse_loss),
        (
            lambda a, b: F.kl_div(a.log_softmax(-1), b, reduction="batchmean"),
            ONE_HOT,
            F.cross_entropy,
        ),
        (
            lambda a, b: F.binary_cross_entropy_with_logits(a, b.float()),
            ONE_HOT.long(),
            nn.BCEWithLogitsLoss(),
        ),
    ],
)
def test_the_kind_of_task_is_told_for_less_usual_losses(loss_fn, labels, like):
    actual = regularizer(families.mlp(0.5), "rdrop", loss_fn, labels)
    assert actual == pytest.approx(
        regularizer(families.mlp(0.5), "rdrop", like, labels.float()), rel=5e-3
    )


def test_segmentation_has_its_classes_second():
    model = nn.Sequential(nn.Dropout(0.5), nn.Conv2d(2, 3, 1))
    x, labels = torch.randn(4, 2, 5, 6), torch.randint(3, (4, 5, 6))
    one_hot = F.one_hot(labels).movedim(-1, 1).float()
    found = [regularizer(model, "rdrop", F.cross_entropy, y, x) for y in (labels, one_hot)]
    assert found[0] == pytest.approx(found[1], abs=1e-5)
    prediction = td.mc_predict(model, x)
    assert_same(prediction.mean.sum(1), torch.ones(4, 5, 6))
    assert prediction.entropy.shape == labels.shape


@pytest.mark.parametrize(
    ("ignored", "loss_fn"),
    [
        (0, nn.CrossEntropyLoss(ignore_index=0)),
        (0, partial(F.cross_entropy, ignore_index=0)),
        (255, lambda a, b: F.cross_entropy(a, b, ignore_index=255)),
    ],
)
def test_labels_that_the_loss_ignores_are_left_out_of_the_divergence(ignored, loss_fn):
    actual = regularizer(families.mlp(0.5), "rdrop", loss_fn, Y.masked_fill(Y == 0, ignored))
    expected = regularizer(families.mlp(0.5), "rdrop", F.cross_entropy, Y.masked_fill(Y == 0, -100))
    assert actual == pytest.approx(expected, abs=1e-6)


def test_a_loss_fn_may_squeeze_its_own_logits():
    model = nn.Sequential(nn.Dropout(0.5), nn.Linear(6, 1))
    squeezing = regularizer(model, "rdrop", lambda a, b: F.mse_loss(a.squeeze(1), b), X[:, 0])
    assert squeezing == regularizer(model, "rdrop", F.mse_loss, X[:, 0])


def test_ids_that_the_model_transposes_have_their_examples_first():
    def forward(self, ids):
        return self.rnn(self.embedding(ids).transpose(0, 1))[0]

    model = model_of(forward, embedding=nn.Embedding(50, 4), rnn=nn.LSTM(4, 4))
    embedded = record_outputs(model.embedding)
    td.apply(model, td.TokenDropout(0.999999, keep=0))
    model(torch.arange(10).view(2, 5))
    assert embedded[0].eq(0).all(-1).tolist() == [[False, True, True, True, False]] * 2


@pytest.mark.parametrize(
    "change", [parametrizations.weight_norm, lambda m: prune.l1_unstructured(m, "weight", 1)]
)
def test_drop_connect_reaches_a_weight_that_is_computed(change):
    model = nn.Sequential(change(nn.Linear(64, 64, bias=False)))
    td.apply(model, td.DropConnect(0.3))
    assert zero_share([model(torch.eye(64))]) == pytest.approx(0.3, abs=0.03)
    assert zero_share([model.eval()(torch.eye(64))]) < 0.001


def test_heads_that_are_a_module_each_are_dropped_as_heads_and_as_a_branch():
    def attend(self, x):
        return (self.query(x) @ self.key(x).mT).softmax(-1) @ self.value(x)

    def join(self, x):
        return self.proj(torch.cat([head(x) for head in self.heads], -1))

    def block(self, x):
        return x + self.sa(self.norm(x))

    def head():
        return model_of(attend, **{name: nn.Linear(6, 2) for name in ("query", "key", "value")})

    sa = model_of(join, heads=nn.ModuleList(head() for _ in range(3)), proj=nn.Linear(6, 6))
    model = nn.Sequential(model_of(block, norm=nn.LayerNorm(6), sa=sa))
    joined = record_calls(sa.proj)
    handle = td.apply(model, td.DropHead(0.3), td.DropPath(0.1))
    model(torch.randn(512, 2, 6))
    assert [(s.kind, s.path) for s in handle.sites] == [
        ("heads", "0.sa.proj"),
        ("branch", "0.sa.proj"),
    ]
    assert zero_share([joined[-1][0]]) == pytest.approx(0.3, abs=0.04)


def test_a_model_that_writes_to_its_input_gives_each_pass_the_same_one():
    def forward(self, batch, shift):
        batch.x = self.net(batch.x + shift.add_(1))
        return F.cross_entropy(batch.x, Y)

    model, shift = model_of(forward, net=families.mlp()), torch.zeros(())
    handle = td.apply(model, td.MoReDrop(0))
    model(SimpleNamespace(x=X), shift)
    assert handle.metrics["gap"] == shift == 0


def test_a_hard_coded_rate_beside_an_attribute_is_set_too():
    def forward(self, x):
        return F.dropout(F.dropout(x, self.dropout, self.training), 0.5, self.training)

    model = model_of(forward)
    model.dropout = 0.2
    td.apply(model, td.Dropout(0.1))
    assert zero_share([model(torch.ones(20_000))]) == pytest.approx(1 - 0.9**2, abs=0.015)


def test_noise_of_the_users_own_making_counts_and_a_lazy_layer_does_not():
    def locked(self, x, rate=0.5):
        return x * x.new_empty(1, x.size(1)).bernoulli_(1 - rate) if self.training else x

    model = nn.Sequential(nn.LazyLinear(32), model_of(locked), nn.Linear(32, 3))
    handle = td.apply(model, td.MoReDrop(), loss_fn=F.cross_entropy)
    for _ in range(2):
        step(model, {"input": X, "labels": Y})
    assert handle.metrics["gap"] != 0
