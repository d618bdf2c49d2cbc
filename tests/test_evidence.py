import json
import shlex

import pytest
from typer.main import get_command

from scripts.evidence.pages import RESULTS, pages
from scripts.evidence.studies import STUDIES, command
from torchdrop.cli.app import app
from torchdrop.report import as_text
from torchdrop.study.comparison.arms import gather


def test_the_tables_in_the_docs_are_those_of_the_result_files():
    assert [path.name for path, text in pages().items() if path.read_text("utf-8") != text] == []


@pytest.mark.parametrize("name", STUDIES)
def test_each_result_is_that_of_its_command(name):
    compare = get_command(app).commands["compare"]
    flags = compare.make_context("compare", shlex.split(" ".join(command(name)))[2:]).params
    found = json.loads((RESULTS / f"{name}.json").read_bytes())
    for key in ("model", "train", "test", "limit", "lr", "epochs", "max_steps", "eval_every"):
        assert flags[key] is None or str(flags[key]) == str(found["settings"][key])
    assert [arm["method"] for arm in found["arms"]] == gather(flags["method"])
    lacking = [arm["method"] for arm in found["arms"] if None in arm["scores"]]
    assert (len(found["seeds"]), lacking) == (flags["seeds"], ["none"] if name == "cola" else [])
    assert "Recommended" in as_text(found)
