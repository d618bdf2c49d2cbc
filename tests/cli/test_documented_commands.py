"""The commands in the README and the docs."""

import csv
import re
import shlex
import shutil
from pathlib import Path

import openpyxl
from typer.main import get_command

from torchdrop.cli import main
from torchdrop.cli.app import app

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


def test_the_readme_and_the_tutorial_lead_from_a_csv_to_predictions(
    setups, jobs, tmp_path, monkeypatch, capsys
):
    tutorial = commands(ROOT / "docs/tutorials/spreadsheet.md", "sh")
    assert all(command in tutorial for command in commands(ROOT / "README.md", "sh"))
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    quick = ["--model", str(setups["bert"].model), "--budget", "1h", "--max-steps", "3"]
    for command in tutorial:
        assert main(command + quick * (command[0] == "fit")) == 0
    with Path("examples/tickets.csv").open() as file:
        teams = {row["team"] for row in csv.DictReader(file)}
    header, *rows = openpyxl.load_workbook("answers.xlsx").active.values
    assert len(rows) == 6
    assert {row[header.index("label_1")] for row in rows} <= teams
    assert "id,text,prediction,confidence" in capsys.readouterr().out
