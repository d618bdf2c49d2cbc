from rich.cells import cell_len

from tests.report.examples import comparison, sweep
from torchdrop.report import as_text, layout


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


def test_a_table_shows_markup_and_escape_sequences_as_text_in_any_terminal(monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "dumb")
    monkeypatch.setenv("COLUMNS", "10")
    rows = [["[red]a[/] :smile:", 1], ["\x1b[2J\nb", 22]]
    assert layout.table(["[b]name", "n"], rows, numeric=[1]).splitlines() == [
        "[b]name             n",
        "[red]a[/] :smile:   1",
        r"\x1b[2J b          22",
    ]


def test_a_long_spec_wraps_after_its_separators_and_no_number_is_cut():
    spec, number = "unidrop:structure=0+layerdrop:target=decoder", "9" * 110
    lines = layout.table(None, [[spec, number]], wrap_labels=True).splitlines()
    assert lines == [f"unidrop:structure=0+  {number}", "layerdrop:", "target=decoder"]
