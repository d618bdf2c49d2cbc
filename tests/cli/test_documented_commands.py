"""The commands in the README and the docs."""

import http.client
import json
import re
import runpy
import shlex
import shutil
import threading
from pathlib import Path

import openpyxl
import pytest
from typer.main import get_command

import torchdrop as td
from torchdrop.cli import main
from torchdrop.cli.app import app
from torchdrop.study.fitting import search
from torchdrop.tasks.common.encoders import Encoder

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def commands(page, language=r"\w*"):
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    text = "".join(code for kind, code in blocks if re.fullmatch(language, kind))
    lines = text.replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("torchdrop ")]


def test_every_command_in_the_docs_has_known_flags_and_the_required_ones():
    known, seen = get_command(app).commands, 0
    for page in PAGES:
        for name, *words in commands(page):
            flags = {flag for p in known[name].params for flag in (*p.opts, *p.secondary_opts)}
            shown = set(re.findall(r"(?<![\w-])--[\w-]+", " ".join(words)))
            assert shown <= flags, page
            required = {p.opts[0] for p in known[name].params if p.required}
            missing = {flag for flag in required - shown if flag.startswith("--")}
            assert not missing or {"--config", "--preset", "..."} & set(words), (page, words)
            seen += len(shown)
    assert seen > 50


@pytest.fixture
def in_a_clone(setups, jobs, suggest, tmp_path, monkeypatch):
    """A tiny encoder stands in for the suggested ones, and the search stops after one recipe."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(search, "MOST_TRIALS", 1)
    suggest(Encoder(setups["bert"].model))


def test_the_tutorial_leads_from_a_spreadsheet_through_a_review_to_a_served_model(
    in_a_clone, capsys
):
    page = ROOT / "docs/tutorials/spreadsheet.md"
    tutorial = commands(page, "sh")
    assert all(command in tutorial for command in commands(ROOT / "README.md", "sh"))
    for command in tutorial:
        assert main(command + ["--max-steps", "3"] * (command[0] == "fit")) == 0
        if command[0] == "review":
            book = openpyxl.load_workbook("review.xlsx")
            book.active["B2"] = book.active["B3"] = "corrected"
            book.save("review.xlsx")
    assert "id,text,prediction,confidence,novelty" in capsys.readouterr().out

    text = page.read_text("utf-8")
    script, folder = re.search(r"^python (\S+) (\S+)", text, re.M).groups()
    with runpy.run_path(script)["serve"](folder, port=0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        connection = http.client.HTTPConnection("127.0.0.1", server.server_port)
        connection.request("POST", "/", body := re.search(r"-d '(.*)'", text)[1])
        (answer,) = json.load(connection.getresponse())
        server.shutdown()
    model = td.load("runs/reviewed")
    assert "corrected" in model.classes_
    assert answer["probability"] == pytest.approx(
        model.predict_proba(json.loads(body)).max(), abs=0.02
    )
    assert Path(script).read_text().split("\n", 2)[2] in (ROOT / "docs/export.md").read_text(
        "utf-8"
    )


def test_the_readmes_first_lines_of_python_run(in_a_clone):
    code, names = (
        re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)[1],
        {},
    )
    exec(code, names)
    assert list(names["model"].classes_) == sorted(set(names["tickets"]["team"]))
