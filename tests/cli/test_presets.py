import subprocess
import sys

import pytest
import typer

from tests.cli.test_app import HEAVY
from torchdrop.cli.presets import presets
from torchdrop.errors import TorchdropError
from torchdrop.study.presets import all_presets


@pytest.fixture
def shown(capsys):
    """The command's lines, each with single spaces."""
    app = typer.Typer()
    app.command()(presets)

    def shown(*arguments):
        app(list(arguments), standalone_mode=False)
        return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]

    return shown


def test_the_list_has_a_line_a_preset_with_its_figures(shown):
    lines = shown()
    assert [line.split()[0] for line in lines[1:-2]] == list(all_presets())
    assert "moredrop-bert-rte accuracy 0.6799 0.6998 5 moredrop:p=0.3,alpha=0.5" in lines
    assert "moredrop-vit-cifar10 accuracy 0.9868 0.9910 6 moredrop:p=0.1,alpha=1" in lines
    assert "unidrop-iwslt14-de-en bleu 34.84 36.88 8 unidrop" in lines
    assert "moredrop-bert-rte-grid accuracy - - 57 moredrop:p=0.1,alpha=1" in lines


def test_one_preset_shows_settings_arms_and_its_command(shown):
    lines = shown("moredrop-bert-mnli")
    assert {"--lr 2e-05", "--max-length 128 ours"} <= set(lines)
    assert "row method accuracy mismatched table mean" in lines
    assert "* + MoReDrop moredrop:p=0.2,alpha=1 0.8498 0.8527 0.8455" in lines
    assert "+ MoReDrop moredrop:p=0.2,alpha=1,stop_gradient=true 0.8498 0.8527 0.8455" in lines
    assert lines[-1] == (
        "torchdrop compare --preset moredrop-bert-mnli --train TRAIN "
        "--eval DEV_MATCHED --eval DEV_MISMATCHED --out DIR"
    )


def test_an_arms_own_choices_are_marked_and_explained(shown):
    lines = shown("moredrop-vit-cifar10")
    assert {"--augment crop", "+ R-Drop rdrop:p=0.1,weight=1 0.9897 weight"} <= set(lines)
    assert "weight=1 is our choice" in " ".join(lines)


def test_every_preset_can_be_shown(shown):
    for name in all_presets():
        assert f"--preset {name} --train" in shown(name)[-1]


def test_an_unknown_name_is_an_error(shown):
    with pytest.raises(TorchdropError, match="Did you mean 'unidrop-roberta-trec'"):
        shown("roberta-trec")


def test_listing_imports_nothing_heavy():
    code = "import sys; from torchdrop.cli.presets import presets; presets(); print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert not set(done.stdout.splitlines()[-1].split()) & HEAVY
