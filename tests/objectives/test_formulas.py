"""Each objective's loss and gradient against its formula, on a model that torchdrop never saw."""

import copy
from itertools import combinations

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

import torchdrop as td
from tests import families
from tests.helpers import assert_same, gradients, record_calls, step

X, Y = torch.linspace(-2, 2, 48).view(8, 6).sin() * 3, torch.arange(8) % 3
P = 0.5
WEIGHTED = (nn.Linear, nn.Conv2d, hf.Conv1D)


def kl(first, second):
    return (first.softmax(-1) * (first.log_softmax(-1) - second.log_softmax(-1))).sum(-1)


class Bench:
    """A step of ``method`` on an MLP, and the same passes by hand with the masks that it drew."""

    def __init__(self, method, loss_fn=F.cross_entropy, labels=Y):
        model, self.twin = families.mlp(), families.mlp()
        calls = record_calls(model[3])
        self.handle = td.apply(model, method, loss_fn=loss_fn)
        self.output = model(X, labels=labels)
        self.grads = gradients(model, self.output.loss)
        self.masks = [features != 0 for features, _ in calls]

    def logits(self, index=None):
        hidden = self.twin[0](X).tanh()
        return self.twin[3](hidden if index is None else hidden * self.masks[index] / (1 - P))

    def loss(self, index=None):
        return F.cross_entropy(self.logits(index), Y)

    def check(self, expected, returned):
        assert_same(self.output.loss, expected)
        assert_same(self.output.logits, returned)
        assert_same(self.grads, gradients(self.twin, expected))


@pytest.mark.parametrize("method", [td.MoReDrop, td.MoReDropL])
@pytest.mark.parametrize("stop_gradient", [False, True])
@pytest.mark.parametrize("alpha", [0.1, 1.0, 1.9])
def test_moredrop(method, stop_gradient, alpha):
    bench = Bench(method(P, alpha=alpha, stop_gradient=stop_gradient))
    assert bench.masks[0].all() and not bench.masks[1].all()
    dense, sub = bench.loss(), bench.loss(1)
    gap = (sub.detach() if stop_gradient else sub) - dense
    bench.check(dense + torch.tanh(alpha * gap / 2), bench.logits())

    w = alpha / 2 / torch.cosh(alpha * gap.detach() / 2) ** 2
    of_dense, of_sub = gradients(bench.twin, bench.loss()), gradients(bench.twin, bench.loss(1))
    share = 0 if stop_gradient else w
    assert_same(bench.grads, {k: (1 - w) * of_dense[k] + share * of_sub[k] for k in of_dense})
    regularizer = torch.tanh(alpha * gap / 2)
    parts = {"dense_loss": dense, "sub_loss": sub, "gap": gap, "regularizer": regularizer}
    expected = {
        name: value.item() for name, value in {"loss": dense + regularizer, **parts}.items()
    }
    assert bench.handle.metrics == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("weight", [0.3, 4])
def test_rdrop(weight):
    bench = Bench(td.RDrop(P, weight=weight))
    first, second = bench.logits(0), bench.logits(1)
    assert not torch.equal(*bench.masks)
    regularizer = weight * (kl(first, second) + kl(second, first)).mean() / 2
    bench.check((bench.loss(0) + bench.loss(1)) / 2 + regularizer, first)
    assert bench.handle.metrics["regularizer"] == pytest.approx(regularizer.item(), abs=1e-5)


def test_fraternal():
    bench = Bench(td.Fraternal(P))
    first, second = bench.logits(0), bench.logits(1)
    bench.check((bench.loss(0) + bench.loss(1)) / 2 + 0.15 * ((first - second) ** 2).mean(), first)


def test_eld():
    bench = Bench(td.ELD(P))
    regularizer = 0.25 * ((bench.logits(1) - bench.logits()) ** 2).mean()
    bench.check(bench.loss(1) + regularizer, bench.logits())
    assert bench.handle.metrics["regularizer"] == pytest.approx(regularizer.item(), abs=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_worst_case_drop(seed):
    def divergence(pair):
        first, second = map(bench.logits, pair)
        return (kl(first, second) + kl(second, first)).mean() / 2

    torch.manual_seed(seed)
    bench = Bench(td.WorstCaseDrop(P, weight=2, candidates=5))
    assert len(bench.masks) == 7
    one, other = max(combinations(range(5), 2), key=divergence)
    task = (bench.loss(one) + bench.loss(other)) / 2
    bench.check(task + 2 * divergence((one, other)), bench.logits(one))


def bernoulli_kl(first, second):
    return kl(*(torch.stack([x, torch.zeros_like(x)], -1) for x in (first, second)))


@pytest.mark.parametrize(
    ("loss_fn", "distance"),
    [
        (F.mse_loss, lambda a, b: (a - b) ** 2),
        (nn.SmoothL1Loss(), lambda a, b: (a - b) ** 2),
        (nn.BCEWithLogitsLoss(), lambda a, b: (bernoulli_kl(a, b) + bernoulli_kl(b, a)) / 2),
        (F.cross_entropy, lambda a, b: (kl(a, b) + kl(b, a)) / 2),
    ],
)
def test_rdrop_tells_the_kind_of_task_from_loss_fn(loss_fn, distance):
    labels = F.one_hot(Y).float()
    bench = Bench(td.RDrop(P), loss_fn, labels)
    first, second = bench.logits(0), bench.logits(1)
    task = (loss_fn(first, labels) + loss_fn(second, labels)) / 2
    bench.check(task + distance(first, second).mean(), first)


@pytest.mark.parametrize(
    ("labels", "settings", "distance"),
    [
        (torch.rand(4), {"num_labels": 1}, lambda a, b: (a - b) ** 2),
        (torch.rand(4, 3), {"problem_type": "regression"}, lambda a, b: (a - b) ** 2),
        (torch.eye(4, 3), {}, lambda a, b: (bernoulli_kl(a, b) + bernoulli_kl(b, a)) / 2),
    ],
)
def test_rdrop_tells_the_kind_of_task_from_the_model(labels, settings, distance):
    model = families.build("bert", **settings)
    calls = record_calls(model.classifier)
    handle = td.apply(model, td.RDrop())
    model(**families.batch("bert") | {"labels": labels})
    expected = distance(calls[0][1], calls[1][1]).mean().item()
    assert handle.metrics["regularizer"] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("family", "auto", "shifted"),
    [
        ("gpt2", None, True),
        ("llama", None, True),
        ("t5", None, False),
        ("bart", None, False),
        ("bart", hf.AutoModelForCausalLM, False),
        ("bert", hf.AutoModelForMaskedLM, False),
    ],
)
def test_only_labelled_positions_count_in_the_divergence(family, auto, shifted):
    model = families.build(family, auto=auto)
    batch = families.batch("gpt2" if auto else family)
    batch["labels"][:, :3] = -100
    calls = record_calls(model.get_output_embeddings())
    handle = td.apply(model, td.RDrop())
    model(**batch)
    first, second, labelled = calls[0][1], calls[1][1], batch["labels"] != -100
    if shifted:
        first, second, labelled = first[:, :-1], second[:, :-1], labelled[:, 1:]
    expected = ((kl(first, second) + kl(second, first)) / 2)[labelled].mean().item()
    assert handle.metrics["regularizer"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("spec", ["layerdrop:p=0.5+rdrop", "layerdrop:p=0.5+moredrop"])
@pytest.mark.parametrize("family", ["bert", "llama", "t5"])
def test_a_repeated_or_padded_batch_gives_the_same_loss(spec, family):
    # LayerDrop's masks do not depend on the batch's shape, so all three calls share them.
    model, batch = families.build(family, dropout=0), families.batch(family)
    handle = td.apply(model, spec)
    repeated = {name: torch.cat([value, value]) for name, value in batch.items()}
    padded = {
        name: F.pad(value, (0, 5), value=-100 if name == "labels" else 0)
        if value.ndim > 1
        else value
        for name, value in batch.items()
    }
    regularizers = []
    for seed in range(4):
        expected, _ = step(model, batch, seed)
        regularizers.append(abs(handle.metrics["regularizer"]))
        assert_same(step(model, repeated, seed)[0], expected)
        assert_same(step(model, padded, seed)[0], expected)
    assert max(regularizers) > 1e-4


@pytest.mark.parametrize("stop_gradient", [False, True])
@pytest.mark.parametrize("family", [*families.TRANSFORMERS, "xlm-roberta", "resnet"])
def test_moredropl_equals_two_full_passes_but_runs_the_backbone_once(family, stop_gradient):
    model, batch = families.build(family), families.batch(family)
    twin = families.build(family, dropout=0)
    handle = td.apply(model, td.MoReDropL(P, stop_gradient=stop_gradient))
    (site,) = handle.sites
    head_calls = record_calls(model.get_submodule(site.path))
    backbone = next(m for m in model.base_model.modules() if isinstance(m, WEIGHTED))
    backbone_calls = record_calls(backbone)
    actual = step(model, batch)
    assert len(backbone_calls) == 1

    dense = twin(**batch)
    assert head_calls[0][1].shape == dense.logits.shape
    mask = head_calls[1][0] != 0
    twin.get_submodule(site.path).register_forward_pre_hook(lambda _, a: a[0] * mask / (1 - P))
    sub = twin(**batch).loss
    expected = dense.loss + torch.tanh(((sub.detach() if stop_gradient else sub) - dense.loss) / 2)
    assert_same(actual, (expected.detach(), gradients(twin, expected)))


class HeadFirst(nn.Module):
    def __init__(self, in_place=False):
        super().__init__()
        self.z, self.a, self.in_place = nn.Linear(32, 3), nn.Linear(6, 32), in_place

    def forward(self, x):
        hidden = self.a(x)
        if self.in_place:
            hidden += 1
            return self.z(hidden)
        return self.z(hidden + 1)


def test_moredropl_finds_the_last_layer_to_run_whatever_its_name():
    model = HeadFirst()
    first, last = record_calls(model.a), record_calls(model.z)
    handle = td.apply(model, td.MoReDropL(P), loss_fn=F.cross_entropy)
    model(X, labels=Y)
    assert [site.path for site in handle.sites] == ["z"]
    assert all(torch.equal(seen, X) for seen, _ in first)
    assert last[0][0].all() and not last[1][0].all()


def test_moredropl_stays_right_when_the_model_writes_in_place():
    clean = HeadFirst()
    messy = copy.deepcopy(clean)
    messy.in_place = True
    for model in (clean, messy):
        td.apply(model, td.MoReDropL(P, target="z"), loss_fn=F.cross_entropy)
    with pytest.warns(td.TorchdropWarning, match="backbone twice"):
        actual = step(messy, {"x": X, "labels": Y})
    assert_same(actual, step(clean, {"x": X, "labels": Y}))


def test_a_model_that_is_its_own_last_layer_is_regularised():
    model = nn.Linear(6, 3)
    handle = td.apply(model, td.MoReDropL(P), loss_fn=F.cross_entropy)
    output = model(X, labels=Y)
    assert_same(output.logits, F.linear(X, model.weight, model.bias))
    assert handle.metrics["gap"] != 0


def test_a_vanishing_gradient_is_warned_of():
    with pytest.warns(td.TorchdropWarning, match="vanishes"):
        td.MoReDrop(alpha=2, stop_gradient=True)
