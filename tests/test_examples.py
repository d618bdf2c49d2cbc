"""Runs the examples, and the Python in the README and the docs."""

import json
import math
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

import torchdrop as td
from tests import families
from tests.helpers import step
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
    [p for p in sorted(ROOT.glob("examples/*.py")) if p.stem not in ("lora", "serve")],
    ids=lambda p: p.name,
)
def test_each_example_runs_and_learns(path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", [str(path)])
    runpy.run_path(str(path), run_name="__main__")
    assert float(capsys.readouterr().out.split()[-1]) > FLOORS[path.name]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_the_code_on_each_page_runs(page, tmp_path, monkeypatch):
    """Blocks share their names down a page. Outside the README and tutorials, they get a model."""
    text, names = page.read_text(), {"__name__": "__main__"}
    family = (
        "resnet" if re.search(r"resnet|DropBlock\(|SpatialDropout\(|Cutout\(", text) else "bert"
    )
    family = "vit" if page.stem == "patchdropout" else family
    monkeypatch.chdir(tmp_path)
    # A noise's card gets a model without dropout, so that only the noise can vary the loss.
    needs_noise = not issubclass(built_in_methods().get(page.stem, td.Objective), td.Noise)
    stands_alone = page.name == "README.md" or page.parent.name == "tutorials"
    if not stands_alone:
        exec("import torchdrop as td", names)
    for skipped, code in BLOCK.findall(text):
        if not skipped:
            if not stands_alone and ("td.apply(model" in code or "model" not in names):
                model = families.build(family, dropout=0.1 * needs_noise)
                names |= {"model": model, "batch": families.batch(family)}
            exec(compile(code, str(page), "exec"), names)
    handle = names.get("handle")
    if handle is not None and page.parent.name == "methods":
        step(names["model"], names["batch"], 0)
        with torch.no_grad():  # Mixout acts only once training has moved the weights
            for weight in names["model"].parameters():
                weight.mul_(0.9)
        losses = {float(step(names["model"], names["batch"], seed)[0]) for seed in range(8)}
        assert len(losses) > 1


def test_every_method_has_a_card():
    assert {card.stem for card in ROOT.glob("docs/methods/*.md")} == set(built_in_methods())


def test_each_card_has_one_whole_bibtex_entry():
    for card in ROOT.glob("docs/methods/*.md"):
        (entry,) = re.findall(r"```bibtex\n(.*?)```", card.read_text("utf-8"), re.DOTALL)
        fields = set(re.findall(r"^  (\w+)=", entry, re.MULTILINE))
        assert fields - {"journal", "booktitle"} == {"author", "title", "year"}, card
        assert entry.count("{") == entry.count("}"), card
