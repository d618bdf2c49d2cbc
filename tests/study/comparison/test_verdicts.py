import numpy as np
import pytest
from scipy.stats import t

from torchdrop.report import as_text
from torchdrop.study.comparison.direction import direction
from torchdrop.study.comparison.verdicts import Arm, Context, judge

SEEDS = list(range(5))


def arm(method, test, on_eval=None, **more):
    wobble = np.random.default_rng(list(method.encode())).normal(0, 0.001, 5)
    scores = dict(enumerate(test + wobble + np.arange(5) / 10))
    eval_scores = dict.fromkeys(SEEDS, on_eval) if on_eval else {}
    return Arm(method, scores, eval_scores=eval_scores, **more)


def judged(*arms, lower=False):
    found = judge(list(arms), Context("score", lower, "default", SEEDS))
    return found, {line["method"]: line for line in found["arms"]}


@pytest.mark.parametrize(("lower", "winner"), [(False, "rdrop"), (True, "none")])
def test_pairing_finds_a_gain_far_below_the_spread_of_seeds(lower, winner):
    arms = arm("none", 0.48), arm("default", 0.5), arm("rdrop", 0.52), arm("eld", 0.5)
    found, lines = judged(*arms, lower=lower)
    assert sorted(line["verdict"] for line in found["arms"]) == [
        *("baseline", "better", "unclear", "worse")
    ]
    assert (found["recommended"], lines[winner]["verdict"]) == (winner, "better")
    assert "settle" in lines["eld"]["advice"]


def test_where_nothing_wins_the_baseline_is_recommended():
    found, _ = judged(arm("default", 0.5), arm("rdrop", 0.5002))
    assert (found["recommended"], found["apply"]) == ("default", None)


def test_eval_chooses_the_setting_and_test_gives_the_verdict():
    base, good = arm("default", 0.5, 0.5), arm("rdrop:p=0.3", 0.6, 0.55)
    found, lines = judged(base, arm("rdrop:p=0.1", 0.52, 0.7), good)
    assert found["apply"] == "td.apply(model, td.RDrop(p=0.1))"
    assert [line["chosen"] for line in lines.values()] == [None, True, False]
    assert not any("optimistic" in note for note in found["notes"])
    found, lines = judged(base, arm("rdrop:p=0.1", 0.5, 0.7), good)
    assert (found["recommended"], lines["rdrop:p=0.3"]["verdict"]) == ("default", "better")


def test_without_a_test_split_a_swept_winner_is_called_optimistic():
    found, _ = judged(arm("default", 0.5), arm("rdrop:p=0.1", 0.52), arm("rdrop:p=0.3", 0.6))
    assert found["recommended"] == "rdrop:p=0.3"
    assert any("optimistic" in note for note in found["notes"])


def test_an_arm_cannot_win_on_the_runs_that_survived():
    lucky = arm("rdrop", 0.6, errors={4: "NaN"})
    del lucky.scores[4]
    found, lines = judged(arm("default", 0.5), lucky)
    assert lines["rdrop"]["difference"] == pytest.approx(0.1, abs=0.002)
    assert (lines["rdrop"]["verdict"], lines["rdrop"]["scores"][4]) == ("unclear", None)
    assert found["failures"] == [{"method": "rdrop", "seed": 4, "error": "NaN"}]


def test_one_more_row_right_in_each_of_three_seeds_is_no_win():
    base = Arm("default", {0: 0.80, 1: 0.84, 2: 0.82})
    _, lines = judged(base, Arm("rdrop", {seed: x + 0.02 for seed, x in base.scores.items()}))
    assert lines["rdrop"]["verdict"] == "unclear"


def test_one_seed_gives_a_difference_and_a_cost_but_no_interval():
    _, lines = judged(Arm("default", {0: 1}, seconds={0: 2}), Arm("eld", {0: 9}, seconds={0: 3}))
    fields = [lines["eld"][name] for name in ("difference", "cost", "interval", "verdict")]
    assert fields == [8, 1.5, None, "unclear"]


def test_a_name_tells_whether_lower_is_better():
    for name in "val_loss", "testError", "RMSLE", "valloss", "eval/WER", "val_cross_entropy":
        assert direction(name, None) == (True, [])
    for name in "accuracy", "score", "answer_f1", "error_reduction":
        assert direction(name, None) == (False, [])
    assert "taken as better" in direction("latency", None)[1][0]
    assert direction("latency", True) == (True, [])


def seven_arms(spread_of_second=1.0):
    scores = np.random.default_rng(0).normal(size=(7, 5))
    scores[1] *= spread_of_second
    names = ["default", *"abcdef"]
    return scores, [Arm(n, dict(enumerate(row))) for n, row in zip(names, scores, strict=True)]


def test_the_pooled_interval_is_the_formulas():
    scores, arms = seven_arms()
    residuals = scores - scores.mean(0) - scores.mean(1, keepdims=True) + scores.mean()
    pooled = 2 * (residuals**2).sum() / (6 * 4)
    found, _ = judged(*arms)
    for line, row in zip(found["arms"][1:], scores[1:] - scores[0], strict=True):
        own = row.var(ddof=1)
        half = (
            max(t.isf(0.025 / 6, 24) * max(own, pooled) ** 0.5, t.isf(0.02, 4) * own**0.5) / 5**0.5
        )
        assert line["interval"] == pytest.approx([row.mean() - half, row.mean() + half])
    assert "Rule: variance between seeds pooled across arms." in " ".join(as_text(found).split())


def test_a_copy_of_the_baseline_is_no_exception_to_the_rule():
    _, arms = seven_arms()
    found, _ = judged(*arms, Arm("none", arms[0].scores))
    assert "pooled across arms." in " ".join(as_text(found).split())


def test_an_arm_that_collapses_keeps_its_variance_to_itself():
    _, arms = seven_arms(spread_of_second=50)
    found, lines = judged(*arms)
    assert "own variance for a." in " ".join(as_text(found).split())
    assert np.diff(lines["b"]["interval"]) < np.diff(lines["a"]["interval"]) / 10


def test_a_result_from_before_pooling_names_its_own_rule():
    found = judge(seven_arms()[1], Context("score", False, "default", SEEDS, rule="own"))
    del found["rule"]
    assert "each arm's own variance" in " ".join(as_text(found).split())
