"""Runs the examples, and the Python in the README and the docs."""

import json
import math
import re
import runpy
import sys
from pathlib import Path

import pytest

from tests import families
from torchdrop.spec import built_in_methods

ROOT = Path(__file__).parents[1]
# What the last figure that each example prints must reach, to show that it learnt.
FLOORS = {
    "trainer.py": 0.6,
    "plain_loop.py": 0.85,
    "self_supervised.py": 0.85,
    "q_learning.py": 0.8,
}
BLOCK = re.compile(r"(<!-- not run -->\n+)?```python\n(.*?)```", re.DOTALL)
PAGES = [
    page
    for page in sorted([ROOT / "README.md", *ROOT.glob("docs/**/*.md")])
    if any(not skipped for skipped, _ in BLOCK.findall(page.read_text()))
]


def test_the_lora_example_reports_a_held_out_loss_for_each_arm(tmp_path, monkeypatch):
    families.build("llama").save_pretrained(tmp_path)
    families.tokenizer().save_pretrained(tmp_path)
    rows = [{"instruction": f"t{i} t4", "input": "", "output": "t5 t6"} for i in range(10, 40)]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    flags = f"--model {tmp_path} --out {tmp_path}/out --method rdrop --held-out 20 --seeds 1"
    monkeypatch.setattr(sys, "argv", ["lora.py", str(tmp_path / "rows.json"), *flags.split()])
    runpy.run_path(str(ROOT / "examples" / "lora.py"), run_name="__main__")
    arms = json.loads((tmp_path / "out" / "comparison.json").read_text())["arms"]
    assert len({arm["mean"] for arm in arms}) == 3
    assert all(arm["mean"] < math.log(families.VOCAB) for arm in arms)


@pytest.mark.parametrize(
    "path",
    [p for p in sorted(ROOT.glob("examples/*.py")) if p.stem != "lora"],
    ids=lambda p: p.name,
)
def test_each_example_runs_and_learns(path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", [str(path)])
    runpy.run_path(str(path), run_name="__main__")
    assert float(capsys.readouterr().out.split()[-1]) > FLOORS[path.name]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_the_code_on_each_page_runs(page, tmp_path, monkeypatch):
    """Blocks share their names down a page. One that makes no model gets a small one."""
    text, names = page.read_text(), {"__name__": "__main__"}
    family = (
        "resnet" if re.search(r"resnet|DropBlock\(|SpatialDropout\(|Cutout\(", text) else "bert"
    )
    family = "vit" if page.stem == "patchdropout" else family
    monkeypatch.chdir(tmp_path)
    exec("import torchdrop as td", names)
    for skipped, code in BLOCK.findall(text):
        if not skipped:
            if "td.apply(model" in code or "model" not in names:
                names |= {"model": families.build(family), "batch": families.batch(family)}
            exec(compile(code, str(page), "exec"), names)
    handle = names.get("handle")
    if handle is not None and page.parent.name == "methods":
        names["model"](**names["batch"]).loss.backward()
        assert handle.metrics["loss"] > 0


def test_every_method_has_a_card():
    assert {card.stem for card in ROOT.glob("docs/methods/*.md")} == set(built_in_methods())
