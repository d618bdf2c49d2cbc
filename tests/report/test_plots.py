import numpy as np
import pytest

from tests.report.examples import comparison, sweep
from torchdrop.report.plots import curves, heat_map, marks, rates, scores


def legend(chart):
    return [text.get_text() for text in chart.figure.legends[0].get_texts()]


def lines(axes):
    return [np.asarray(line.get_xydata()) for line in axes.lines]


def test_an_interval_is_drawn_between_its_ends_with_its_verdict_in_words():
    made = comparison(["none", "a"])
    made["arms"][1].update(interval=[0.01, 0.03], difference=0.02, verdict="better")
    (chart,) = scores.differences(made)
    (axes,) = chart.figure.axes
    *_, interval, point = lines(axes)
    assert [*interval[:, 0], *point[:, 0]] == pytest.approx([1, 3, 2])
    assert [text.get_text() for text in axes.texts] == ["better"]


def test_sweeps_of_one_name_share_a_plot_and_alpha_gets_none():
    specs = ["dropout:p={}", "dropblock:p={}", "rdrop:alpha={}", "cutout:size={}"]
    made = comparison(["none", *(spec.format(x) for spec in specs for x in (0.3, 0.1))])
    for arm in made["arms"][3:5]:
        arm["values"] = {"dropblock.p": arm["values"]["p"]}
    rate, size = rates.rates(made)
    assert legend(rate) == ["none (baseline)", "dropout:p=*", "dropblock:p=*"]
    assert size.title == "Score against size"
    expected = [[0.1, made["arms"][2]["mean"] * 100], [0.3, made["arms"][1]["mean"] * 100]]
    assert lines(rate.figure.axes[0])[1] == pytest.approx(np.array(expected))
    assert not list(heat_map.heat_maps(made))


def test_the_rate_line_of_a_grid_passes_through_its_chosen_setting():
    made = sweep()
    for arm in made["arms"][1:]:
        arm["chosen"] = arm["method"] == "moredrop:p=0.3,alpha=1"
    (chart,) = rates.rates(made)
    assert legend(chart)[1:] == ["moredrop:p=*,alpha=1"]


def test_the_heat_map_puts_each_score_in_its_cell_and_allows_a_missing_one():
    made = sweep()
    del made["arms"][1]
    (chart,) = heat_map.heat_maps(made)
    axes = chart.figure.axes[0]
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("p", "alpha")
    grid = axes.collections[0].get_array()
    assert grid.mask.tolist() == [[True, False, False], [False] * 3]
    assert grid[1, 2] == pytest.approx(made["arms"][-1]["mean"] * 100)


def test_curves_show_a_large_sweep_by_its_chosen_setting_and_a_small_one_whole():
    large = sweep(alphas=(0.5, 1, 2))
    chosen = next(arm["method"] for arm in large["arms"] if arm["chosen"])
    assert [legend(chart) for chart in curves.learning(large)] == [["none", chosen]]
    assert [len(legend(chart)) for chart in curves.learning(sweep())] == [7]


def test_many_unswept_arms_are_split_over_figures_that_each_have_the_baseline():
    names = [f"m{number}" for number in range(10)]
    first, second = map(legend, curves.learning(comparison(["none", *names])))
    assert (first, second) == (["none", *names[:5]], ["none", *names[5:]])


def test_a_curve_joins_the_steps_that_it_has():
    made = comparison(["none"], seeds=1)
    made["arms"][0]["curves"].update(eval_score=[None, 0.5] * 5, eval_loss=[None] * 10)
    (chart,) = curves.learning(made)
    (axes,) = chart.figure.axes
    assert lines(axes)[0].tolist() == [[step, 50] for step in range(200, 1001, 200)]


def test_labels_that_differ_only_in_the_middle_stay_distinct():
    made = comparison([f"{'a' * 80}{middle}{'b' * 80}" for middle in "xy"])
    assert len(set(marks.labels(made).values())) == 2
