import math

import pytest

from tests.report.examples import comparison
from torchdrop.report.names import readable
from torchdrop.report.scale import TIMES, scale_of
from torchdrop.report.tables import latex_file, markdown_file, markdown_table


def cells(made):
    return [[c.strip() for c in row.split("|")[1:-1]] for row in markdown_table(made).splitlines()]


def pair(**changes):
    made = comparison(["none", "unidrop"], measured=False, recommended="unidrop", **changes)
    made["arms"][0].update(mean=0.8, std=0.01)
    made["arms"][1].update(
        mean=0.8125, std=0.02, difference=0.0125, interval=[-0.00001, 0.025], verdict="unclear"
    )
    return made


def test_a_metric_that_runs_to_one_is_shown_times_100_and_empty_columns_are_left_out():
    titles, _, baseline, other = cells(pair(split="eval"))
    assert titles == ["Method", f"accuracy {TIMES}100", "Difference", "95% interval", "Verdict"]
    assert baseline == ["none", "80.00 ± 1.00", "", "", "baseline"]
    assert other == ["**unidrop**", "81.25 ± 2.00", "+1.25", "[-0.00, +2.50]", "unclear"]


def test_own_scores_and_bleu_are_shown_as_they_are():
    assert cells(pair())[2][1] == "0.8000 ± 0.0100"
    assert cells(pair(split="test", metric="bleu"))[2][1] == "0.80 ± 0.01"


@pytest.mark.parametrize(
    ("mean", "difference", "expected"),
    [
        (52000.0, 310.0, ("52000", "+310")),
        (0.99, 0.00002, ("0.990000", "+0.000020")),
        (3e-9, -1e-10, ("3.000e-09", "-1.000e-10")),
        (0.5, 1e-17, ("0.5000", "+0.0000")),
        (0.0, 0.0, ("0.00", "0.00")),
    ],
)
def test_digits_suit_the_size_and_the_differences(mean, difference, expected):
    made = pair()
    for arm in made["arms"]:
        arm.update(mean=mean, std=None, difference=difference)
    scale = scale_of(made)
    assert (scale.score(mean), scale.signed(difference)) == expected


def test_missing_seeds_and_failed_arms_are_marked():
    made = comparison(["none", "a", "b"])
    made["arms"][1]["scores"][0] = None
    made["arms"][2].update(mean=math.nan, scores=[None] * 5, difference=None, interval=None)
    *_, short, failed = cells(made)
    assert short[1].startswith("(n=4) ")
    assert failed[1:5] == ["", "", "", "no score"]


def test_the_files_carry_the_caption_and_the_caveats():
    made = comparison(["none", "a", "b"], notes=["Few rows."])
    for text in (markdown_file(made), latex_file(made)):
        for words in ("Few rows.", "Bonferroni, 2 comparisons", "Log loss", "ECE", "Shift"):
            assert words in text
    assert latex_file(made).count(r"\toprule") == 2
    assert latex_file(pair()).count(r"\toprule") == 1


@pytest.mark.parametrize(
    ("metric", "score"),
    [("spearman", "80.00"), ("f1_micro", "80.00"), ("chrf", "0.80"), ("rmse", "0.8000")],
)
def test_a_tasks_metric_is_shown_in_its_usual_unit(metric, score):
    assert scale_of(pair(split="eval", metric=metric)).score(0.8) == score


@pytest.mark.parametrize(
    ("label", "name"),
    [
        ("unidrop+rdrop:p=0.1,weight=2 †", "UniDrop + R-Drop (p = 0.1, weight = 2) †"),
        ("moredropl:stop_gradient=true", "MoReDropL (stop gradient)"),
        ("none", "No dropout"),
        ("my_noise:p=0.1", "my_noise:p=0.1"),
        ("Ours + 50% [x", "Ours + 50% [x"),
    ],
)
def test_latex_names_methods_as_a_paper_does(label, name):
    assert readable(label) == name
    assert "No dropout" in latex_file(pair()).split("midrule")[1]
