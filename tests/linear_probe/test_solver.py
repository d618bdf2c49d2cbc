import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression, Ridge

from torchdrop.linear_probe import solver
from torchdrop.scoring.calibration import fit_temperature


def fit_linear_head(features, labels, outputs, seed, groups=None, **more):
    folds = solver.assign_folds(labels, groups, seed)
    return solver.fit_linear_head(features, labels, outputs, folds, **more)


def clusters(sizes, width=12, spread=1.0):
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    centres = torch.randn(len(sizes), width)
    return 5 + centres[labels] + spread * torch.randn(len(labels), width), labels, 5 + centres


def standardised(features):
    centred = features - features.mean(0)
    return centred / centred.square().sum(1).mean().sqrt()


def outputs(head, features):
    return features @ head.weights[-1].T + head.biases[-1]


@pytest.mark.parametrize("several", [False, True])
def test_logits_are_scikit_learns_up_to_a_temperature(several):
    features, labels, _ = clusters([30, 20, 10], spread=2)
    rows = np.c_[standardised(features), np.ones(60)]
    if several:
        labels = torch.nn.functional.one_hot(labels).float()
    weights = 0.5 + torch.rand(labels.shape)
    head = fit_linear_head(features, labels, 3, 0, weights=weights)
    peer = LogisticRegression(C=1 / head.penalty, fit_intercept=False, tol=1e-8)
    if several:
        columns = zip(labels.T, weights.T, strict=True)
        expected = np.stack([peer.fit(rows, *c).decision_function(rows) for c in columns], 1)
    else:
        expected = peer.fit(rows, labels, weights).decision_function(rows)
    found = outputs(head, features).numpy()
    assert found / found.std() == pytest.approx(expected / expected.std(), abs=0.03)


@pytest.mark.parametrize("width", [5, 40])
def test_ridge_gives_each_row_the_answer_of_a_fit_without_it(width):
    features = torch.randn(20, width) * torch.linspace(3, 0.1, width)
    labels = features[:, 0] + torch.randn(20) + 7
    head = solver.fit_linear_head(features, labels, 1, torch.arange(20) // 4)
    rows = standardised(features).numpy()
    peer = Ridge(head.penalty)
    whole = peer.fit(rows, labels).predict(rows)
    assert outputs(head, features)[:, 0].numpy() == pytest.approx(whole, abs=0.01)
    assert float(head.logits[0]) == pytest.approx(
        peer.fit(rows[4:], labels[4:]).predict(rows[:1])[0], abs=0.01
    )


def test_rows_of_one_group_are_held_out_together():
    features, labels = torch.randn(40, 60).repeat(3, 1), (torch.arange(40) % 4).repeat(3)

    def accuracy(**groups):
        held_out = fit_linear_head(features, labels, 4, 0, **groups).logits
        return (held_out.argmax(1) == labels).float().mean()

    assert accuracy() > 0.9
    assert accuracy(groups=torch.arange(40).repeat(3)) < 0.5


@pytest.mark.parametrize("sizes", [[1, 1], [1, 2, 9, 0], [2, 2, 2]])
def test_classes_of_very_few_rows_are_learnt(sizes):
    features, labels, _ = clusters(sizes, spread=0.1)
    head = fit_linear_head(features, labels, len(sizes), 0)
    assert head.logits.isfinite().all()
    assert outputs(head, features).argmax(1).tolist() == labels.tolist()


def test_hints_are_used_only_where_they_help():
    features, labels, centres = clusters([3] * 10, spread=1.5)
    assert fit_linear_head(features, labels, 10, 0, hints=centres).used_hints
    assert not fit_linear_head(features, labels, 10, 0, hints=centres.roll(1, 0)).used_hints


def test_a_row_is_answered_by_the_layer_of_its_fold_and_a_row_in_no_fold_is_not_scored():
    features, labels, _ = clusters([20, 20], spread=3)
    folds = torch.arange(40) % 3 - 1
    head = solver.fit_linear_head(features, labels, 2, folds)
    for fold in 0, 1:
        expected = features[folds == fold] @ head.weights[fold].T + head.biases[fold]
        torch.testing.assert_close(head.logits[folds == fold], expected, atol=1e-3, rtol=1e-3)
    assert len(head.weights) == 3 and not head.logits[folds == solver.NO_FOLD].any()


def test_a_solver_that_is_out_of_time_stops_with_a_usable_head():
    features, labels, _ = clusters([3] * 300, width=40, spread=0.7)
    # Each held-out row's class is left with fewer rows than most, which misleads the first steps.
    folds, asked = torch.where(torch.arange(900) % 15 == 0, 0, solver.NO_FOLD), []
    head = solver.fit_linear_head(features, labels, 300, folds, is_late=lambda: not asked.append(1))
    assert len(asked) == 2
    assert (head.logits.argmax(1) == labels)[folds == 0].float().mean() > 0.9


@pytest.mark.parametrize("several", [False, True])
def test_the_temperature_undoes_overconfidence_and_ignores_missing_labels(several):
    logits = 2 * torch.randn(3000, 4)
    labels = logits.sigmoid().bernoulli() if several else logits.softmax(1).multinomial(1)[:, 0]
    labels[:500] = -100
    assert fit_temperature(3 * logits.numpy(), labels.numpy()) == pytest.approx(3, rel=0.1)


def test_a_few_right_answers_do_not_make_a_model_certain():
    logits, labels = torch.eye(2).repeat(4, 1), torch.arange(2).repeat(4)
    confidence = (logits / fit_temperature(logits, labels)).softmax(1).max()
    assert float(confidence) == pytest.approx(0.9, abs=0.001)
    assert fit_temperature(logits, torch.full((8,), -100)) == 1
    assert fit_temperature(0 * logits, labels) == pytest.approx(1, abs=0.01)


def test_unlabelled_rows_mend_a_head_that_has_few_labels():
    features, labels, _ = clusters([200] * 8, width=40, spread=2.2)
    few, spare, scored = (slice(0, None, 50), slice(1, None, 2), slice(2, None, 4))
    alone, helped = (
        fit_linear_head(features[few], labels[few], 8, 0, unlabelled=unlabelled)
        for unlabelled in (None, features[spare])
    )
    right = [
        (outputs(head, features[scored]).argmax(1) == labels[scored]).float().mean()
        for head in (alone, helped)
    ]
    assert helped.used_unlabelled and not alone.used_unlabelled
    assert right[1] > right[0] + 0.05


def test_guesses_do_not_leak_held_out_labels():
    """The labels are random, and each labelled row has many unlabelled twins."""
    features, labels = torch.randn(120, 200), torch.arange(120) % 4
    twins = features.repeat(5, 1) + 0.01 * torch.randn(600, 200)
    head = fit_linear_head(features, labels, 4, 0, unlabelled=twins)
    assert (head.logits.argmax(1) == labels).float().mean() < 0.4


@pytest.mark.parametrize("count", [1, 3])
def test_a_handful_of_unlabelled_rows_does_no_harm(count):
    features, labels, _ = clusters([6, 6, 1])
    head = fit_linear_head(features, labels, 3, 0, unlabelled=features[:count])
    assert (outputs(head, features).argmax(1) == labels)[:12].all()
