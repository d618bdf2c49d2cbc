from rich.cells import cell_len

from tests.report.examples import comparison, sweep
from torchdrop.report import as_text


def test_the_recommendation_comes_last_after_failures_advice_and_notes():
    failures = [{"method": "a", "seed": seed, "error": "No memory."} for seed in (0, 1)]
    made = comparison(["none", "a"], failures=failures, notes=["Few rows."])
    made["arms"][1].update(verdict="unclear", advice="more seeds")
    text = as_text(made)
    parts = ["Verdict", "a (seeds 0, 1): No memory.", "a: more seeds", "Few rows.", "Recommended"]
    assert sorted(parts, key=text.index) == parts
    assert text.splitlines()[-1].strip() == made["apply"]


def test_a_large_sweep_fits_100_columns_and_its_advice_is_short():
    made = sweep((0.1, 0.2, 0.3, 0.4, 0.5, 0.6), (0.1, 0.5, 1, 2, 5))
    for number, arm in enumerate(made["arms"][1:]):
        arm.update(verdict="unclear", advice=f"about {number} seeds", published=0.9)
    text = as_text(made)
    assert max(map(len, text.splitlines())) <= 100
    assert all(arm["method"] in text for arm in made["arms"])
    assert "Shift" in text
    assert f"{made['recommended']}: about" in text
    assert "advice for 29 more" in text


def test_long_and_wide_labels_wrap_whole_and_keep_the_columns_aligned():
    made = comparison(["none", "模型", "z" * 150], measured=False)
    table = as_text(made).split("\n\n")[1].splitlines()
    assert max(map(cell_len, table)) <= 100
    assert "".join(table).count("z") == 150
    assert len({cell_len(line.split("±")[0]) for line in table if "±" in line}) == 1


def test_one_seed_has_no_interval_and_says_why():
    text = as_text(comparison(["none", "a"], seeds=1))
    assert "95%" not in text
    assert "too few seeds" in text
