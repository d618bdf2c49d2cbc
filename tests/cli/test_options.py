import json
import shlex
from pathlib import Path
from typing import Annotated

import pytest
import typer

from torchdrop.cli import main
from torchdrop.cli.config import Config
from torchdrop.cli.options import with_settings
from torchdrop.settings import Settings
from torchdrop.tasks import registry

DATA = "--train t.csv --out o"
REQUIRED = f"--model m --method none {DATA}"


@pytest.fixture
def parsed(tmp_path, monkeypatch):
    """Runs a command up to its training, and returns its settings or its request."""
    monkeypatch.chdir(tmp_path)
    seen = []

    def stop(request, *_, **__):
        seen.append(request)
        raise SystemExit(0)

    monkeypatch.setattr("torchdrop.training.run.run", stop)
    monkeypatch.setattr("torchdrop.cli.compare.compare_and_print", stop)

    def parsed(line, config=None):
        Path("c.json").write_text(json.dumps(config))
        assert main(shlex.split(line + " --config c.json" * (config is not None))) == 0
        return seen.pop()

    return parsed


def test_flags_that_are_left_out_take_the_fields_defaults(parsed):
    assert parsed(f"train {REQUIRED}") == Settings(model="m", train=Path("t.csv"), method="none")


def test_repeated_flags_take_the_types_of_their_fields(parsed):
    one = parsed(f"train {REQUIRED} --eval a --label x --text q --augment 'crop, flip'")
    assert (one.eval, one.label, one.text) == (Path("a"), "x", ("q",))
    assert one.augment == ("crop", "flip")
    two = parsed(f"train {REQUIRED} --eval a --eval b --label x --label y")
    assert (two.eval, two.label) == ((Path("a"), Path("b")), ("x", "y"))


def test_stored_settings_read_back_as_a_config_file_in_both_commands(parsed):
    stored = parsed(f"train {REQUIRED} --eval a --eval b --lr 0.5 --trust-remote-code --seed 4")
    result = {"settings": stored.to_json()}
    assert parsed("train --out o", result) == stored
    assert parsed("compare --out o", result).settings.to_json() == stored.to_json() | {
        "method": "default"
    }


@pytest.mark.parametrize(
    ("config", "flags", "expected"),
    [
        ({}, "", (32, None)),
        ({"batch_tokens": 9}, "", (None, 9)),
        ({}, "--batch-tokens 9", (None, 9)),
        ({"batch_tokens": 9}, "--batch-size 2", (2, None)),
        ({"batch_tokens": None}, "", (32, None)),
    ],
)
def test_a_flag_wins_over_a_file_and_a_file_over_a_preset(parsed, config, flags, expected):
    found = parsed(f"train {DATA} --preset moredrop-bert-mnli {flags}", config)
    assert (found.batch_size, found.batch_tokens) == expected


def test_a_preset_on_the_command_line_wins_over_one_in_the_file(parsed):
    config = {"preset": "moredrop-vit-cifar10"}
    assert "vit" in parsed(f"train {DATA}", config).model
    assert "bert" in parsed(f"train {DATA} --preset moredrop-bert-mnli", config).model


def test_a_misspelt_key_is_an_error_even_when_it_is_null(parsed, capsys):
    assert parsed(f"train {REQUIRED}", {"epochs": None, "seeds": None}).epochs is None
    Path("c.yaml").write_text("epoch:\n")
    assert main(shlex.split(f"train {REQUIRED} --config c.yaml")) == 2
    assert "c.yaml: 'epoch' is not a setting. Did you mean 'epochs'" in capsys.readouterr().err


def test_a_command_takes_some_settings_and_learns_which_were_given(tmp_path):
    app, seen = typer.Typer(), []

    @app.command()
    @with_settings(["seed", "lr", "keep", "text"])
    def command(
        given,
        model: Annotated[list[str] | None, typer.Option()] = None,
        config: Config = None,
    ):
        seen.append((given, model))

    (tmp_path / "c.toml").write_text("lr = 0.5\ntext = []")
    line = ["--seed", "0", "--model", "a", "--model", "b", "--config", str(tmp_path / "c.toml")]
    app(line, standalone_mode=False)
    assert seen == [({"seed": 0, "lr": 0.5}, ["a", "b"])]


@pytest.mark.parametrize("command", ["train", "compare"])
def test_help_lists_the_registrys_tasks(capsys, command):
    assert main([command, "--help"]) == 0
    assert f"--task <{'|'.join(registry.names())}>" in capsys.readouterr().out
