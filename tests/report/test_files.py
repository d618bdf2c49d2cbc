import re
import subprocess
import sys
from xml.etree import ElementTree

import matplotlib
import pytest

from tests.report.examples import AWKWARD, comparison, sweep
from torchdrop.report import as_text, write_report

pytestmark = pytest.mark.filterwarnings("error")


def contents(path):
    return {f.relative_to(path).as_posix(): f.read_bytes() for f in path.rglob("*") if f.is_file()}


def test_a_sweep_gets_every_plot_in_one_page_that_fetches_nothing(tmp_path):
    page = write_report(sweep(rates=(0.1, 0.2)), tmp_path).read_text("utf-8")
    names = ["differences", "cost", "rate", "heatmap", "curves", "gap"]
    plots = {f"plots/{name}.{kind}" for name in names for kind in ("svg", "pdf")}
    assert set(contents(tmp_path)) == {"report.html", "table.md", "table.tex", *plots}
    assert re.findall(r'<section id="(\w+)">', page) == names
    assert '<meta name="generator" content="torchdrop">' in page
    assert not re.search(r"<script|<link|<image|src=|https?:|@import", page)
    ids = re.findall(r' id="([^"]+)"', page)
    assert len(ids) == len(set(ids))
    assert set(re.findall(r'(?:href="|url\()#?([^")]+)', page)) <= set(ids)


def test_the_files_depend_on_neither_the_date_nor_matplotlibs_settings(tmp_path, monkeypatch):
    made = comparison(["none", "a"], measured=False)
    write_report(made, tmp_path / "one")
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "86400")
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30}):
        before = matplotlib.rcParams.copy()
        write_report(made, tmp_path / "two")
        assert dict.items(matplotlib.rcParams) == dict.items(before)
    assert contents(tmp_path / "one") == contents(tmp_path / "two")


def test_stale_plots_are_removed_and_the_users_own_are_kept(tmp_path):
    (tmp_path / "plots").mkdir()
    for name in ("heatmap.svg", "rate-2.pdf", "mine.svg", "cost.png"):
        (tmp_path / "plots" / name).touch()
    write_report(comparison(["none", "a"], measured=False), tmp_path)
    kept = {"differences.svg", "differences.pdf", "mine.svg", "cost.png"}
    assert set(contents(tmp_path / "plots")) == kept


def test_a_single_run_has_its_classes_and_no_word_of_comparing(tmp_path):
    classes = [
        {"label": f"c{n}", "precision": 1, "recall": 1, "f1": 1 - n / 100, "rows": 3}
        for n in range(100)
    ]
    made = comparison(["unidrop"], seeds=1, per_class=classes)
    page = write_report(made, tmp_path, page_only=True).read_text("utf-8")
    assert set(contents(tmp_path)) == {"report.html"}
    assert not re.search("baseline|verdict|recommend", page + as_text(made), re.I)
    assert re.findall(r'<section id="(\w+)">', page) == ["curves", "gap"]
    assert page.index(">c99<") < page.index("All 100 classes") < page.index(">c0<")


def test_awkward_labels_are_drawn_as_typed_without_a_warning(tmp_path, caplog):
    made = comparison([*AWKWARD, "$x^2$", 'a id="b" \U00013000'], measured=False, metric="$_$")
    page = write_report(made, tmp_path).read_text("utf-8")
    drawn = "".join(ElementTree.parse(tmp_path / "plots/differences.svg").getroot().itertext())
    for label in ("$x^2$", "$_$", r"$\frac{1}{$", "模型 モデル", r"_hidden\x1b"):
        assert label in drawn
    assert 'a id="b"' in page
    assert "<script" not in page
    assert not caplog.records


def test_a_comparison_in_which_every_run_failed_still_has_a_page(tmp_path):
    made = sweep() | {"failures": [{"method": "none", "seed": 0, "error": "No memory."}]}
    for arm in made["arms"]:
        arm.update(dict.fromkeys(["mean", "std", "difference", "interval", "cost", "curves"]))
        arm["scores"] = [None] * 5
    page = write_report(made, tmp_path).read_text("utf-8")
    assert "No memory." in page
    assert "<svg" not in page


def test_importing_loads_neither_matplotlib_nor_torch():
    code = "import sys, torchdrop.report; print({'matplotlib', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_the_report_imports_nothing_of_studies_or_training():
    others = "{'torchdrop.study', 'torchdrop.training'}"
    code = f"import sys, torchdrop.report; print({others} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
