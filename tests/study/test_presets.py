import re
import tomllib
from contextlib import nullcontext
from dataclasses import fields
from functools import cache
from importlib.resources import files
from pathlib import Path
from statistics import mean
from typing import get_args, get_type_hints

import pytest

import torchdrop as td
from tests import families
from torchdrop.settings import Settings
from torchdrop.study.presets import all_presets, load_preset
from torchdrop.tasks import registry
from torchdrop.tasks.images.scratch import build_image_model
from torchdrop.tasks.translation.scratch import TRANSFORMERS, build_transformer

PRESETS = all_presets()
STOP = ",stop_gradient=true"
GLUE = ("cola", "sst2", "mrpc", "stsb", "qqp", "mnli", "qnli", "rte")
DIRECTIONS = ("de-en", "en-de", "en-ro", "ro-en", "en-nl", "nl-en", "en-pt", "pt-en")

# The rows in order, as printed: a figure, a second one after a slash, and p and alpha in brackets.
PUBLISHED = {
    "moredrop-resnet18-cifar10": "95.44 95.35(.1) 95.53(.1) 95.79(.1,.1) 95.60(.5,.1) 96.41(.3,.5)",
    "moredrop-resnet18-cifar100": "77.78 78.12(.1) 78.72(.1) 79.11(.3,.5) 79.25(.1,.1) "
    "79.53(.2,.5)",
    "moredrop-resnet18-cifar10-ablation": "95.44",
    "moredrop-roberta-mrpc-ablation": "87.50/90.84",
    "moredrop-vit-cifar10": "98.68(.1) 98.97(.1) 99.14(.1,1) 99.10(.1,1)",
    "moredrop-vit-cifar100": "92.78(.1) 92.90(.1) 93.25(.4,1) 93.38(.1,.5)",
    "moredrop-vit-imagenet": "84.05(.1) 84.62(.1,1) 84.43(.1,1)",
    "moredrop-vit-imagenet-rdrop": "84.16(.1)",
    "moredrop-vit-cifar10-rates": "98.72(.1) 98.66(.3) 97.80(.5) 92.31(.7) 24.67(.9) "
    "98.98(.1) 98.68(.3) 97.52(.5) 86.23(.7) 16.42(.9) "
    "99.11(.1) 99.04(.3) 98.85(.5) 98.50(.7) 99.09(.9)",
    "moredrop-bert-cola": "56.49 58.23(.7,1) 58.99(.2,1)",
    "moredrop-bert-sst2": "93.31 92.52(.3,1) 93.53(.2,1)",
    "moredrop-bert-mrpc": "85.10/89.41 87.12/90.82(.9,2) 87.18/90.86(.3,.1)",
    "moredrop-bert-stsb": "87.92 88.24(.3,.1) 88.31(.1,1)",
    "moredrop-bert-qqp": "91.38/87.55 91.21/87.77(.2,.5) 91.41/87.97(.2,.5)",
    "moredrop-bert-mnli": "83.49/84.84 83.97/84.46(.2,1) 84.98/85.27(.2,1)",
    "moredrop-bert-qnli": "91.46 91.14(.3,1) 91.59(.3,1)",
    "moredrop-bert-rte": "67.99 69.05(.5,.1) 69.98(.3,.5)",
    "moredrop-roberta-cola": "60.07 62.39(.5,.1) 62.37(.2,1)",
    "moredrop-roberta-sst2": "93.86 94.09(.3,.1) 94.79(.2,1)",
    "moredrop-roberta-mrpc": "87.50/90.84 88.19/91.52(.1,2) 89.80/92.44(.7,.1)",
    "moredrop-roberta-stsb": "89.68 90.46(.2,2) 90.55(.4,2)",
    "moredrop-roberta-qqp": "91.02/87.40 91.38/87.94(.3,.5) 91.55/88.17(.2,.5)",
    "moredrop-roberta-mnli": "87.77/87.49 87.20/86.71(.3,.5) 87.90/87.60(.2,1)",
    "moredrop-roberta-qnli": "92.62 92.27(.1,.1) 92.73(.2,1)",
    "moredrop-roberta-rte": "72.77 79.48(.1,.1) 77.45(.2,.1)",
    "unidrop-iwslt14-de-en": "34.84 36.08(.1) 35.09(.1) 35.26(.2) 36.88 35.68 36.70 36.38",
    "unidrop-iwslt14-en-de": "28.67 29.61(.1) 29.03(.1) 28.83(.2) 29.99 29.24 29.92 29.76",
    "unidrop-iwslt14-en-ro": "24.74 25.45(.1) 25.03(.1) 24.98(.2) 25.77 25.18 25.59 25.44",
    "unidrop-iwslt14-ro-en": "32.14 33.12(.1) 32.69(.1) 32.76(.2) 33.49 33.17 33.26 33.26",
    "unidrop-iwslt14-en-nl": "29.64 30.37(.1) 29.97(.1) 29.72(.2) 31.01 30.16 30.55 30.86",
    "unidrop-iwslt14-nl-en": "33.28 34.50(.1) 33.94(.1) 34.00(.2) 34.80 33.90 34.75 34.55",
    "unidrop-iwslt14-en-pt": "39.08 40.10(.1) 39.78(.1) 39.50(.2) 40.62 39.97 40.45 40.37",
    "unidrop-iwslt14-pt-en": "43.63 44.74(.1) 44.02(.1) 43.71(.2) 45.62 44.81 45.60 45.27",
    "unidrop-roberta-mnli": "87.1 87.8",
    "unidrop-roberta-qnli": "92.7 93.2",
    "unidrop-roberta-sst2": "94.7 95.5",
    "unidrop-roberta-mrpc": "89.0 90.4",
    "unidrop-roberta-imdb": "95.7 96.0",
    "unidrop-roberta-yelp": "70.9 71.4",
    "unidrop-roberta-agnews": "95.1 95.5",
    "unidrop-roberta-trec": "97.6 98.0",
}


def rows(preset):
    return [arm for arm in preset.arms if not arm.method.endswith(STOP)]


def family_of(preset):
    return re.search(r"roberta|bert|vit|resnet|transformer", preset.settings["model"])[0]


def vanishes(arm):
    return f"alpha=2{STOP}" in arm.method


@cache
def tiny_model(family):
    """Real classes, made narrow. ViT has no dropout, as on the Hub."""
    if family == "resnet":
        return build_image_model("scratch/resnet18-quarter", 32, {"num_labels": 3})[0].train()
    if family == "transformer":
        size = TRANSFORMERS["scratch/transformer-iwslt"]._replace(width=16, layers=2, inner=16)
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(TRANSFORMERS, "tiny", size)
            return build_transformer("tiny", ["eins zwei", "one two"], 300)[0].train()
    return families.build(family, dropout=0 if family == "vit" else 0.1)


def test_every_figure_and_its_rates_are_the_papers():
    assert PUBLISHED.keys() <= PRESETS.keys()
    for name, preset in PRESETS.items():
        scale = 1 if preset.settings["metric"] == "bleu" else 100
        arms = [arm for arm in rows(preset) if arm.published is not None]
        for arm, cell in zip(arms, PUBLISHED.get(name, "").split(), strict=True):
            figures, _, rates = (re.findall(r"[\d.]+", part) for part in cell.partition("("))
            held = [scale * figure for figure in (arm.published, *arm.also.values())]
            assert held == pytest.approx(list(map(float, figures))), (name, arm.row)
            pairs = re.findall(r"\b(p|alpha)=([\d.]+)", arm.method)
            given = [float(value) for key, value in pairs if key not in arm.ours]
            assert given == list(map(float, rates)), (name, arm.row)


@pytest.mark.parametrize(
    ("model", "averages"),
    [("bert", [0.8354, 0.8405, 0.8455]), ("roberta", [0.8555, 0.8651, 0.8685])],
)
def test_glue_figures_give_the_papers_averages(model, averages):
    columns = zip(*(rows(PRESETS[f"moredrop-{model}-{task}"]) for task in GLUE), strict=True)
    for arms, average in zip(columns, averages, strict=True):
        assert {arm.average for arm in arms} == {average}
        figures = [figure for arm in arms for figure in (arm.published, *arm.also.values())]
        assert mean(figures) == pytest.approx(average, abs=1e-4)


def test_translation_figures_give_the_papers_means():
    presets = [PRESETS[f"unidrop-iwslt14-{direction}"] for direction in DIRECTIONS]
    means = [33.25, 34.24, 33.69, 33.59, 34.77, 34.01, 34.60, 34.49]
    assert all([arm.average for arm in preset.arms] == means for preset in presets)
    for method, average in ("default", 33.25), ("unidrop", 34.77):
        figures = [preset.arm(method).published for preset in presets]
        assert mean(figures) == pytest.approx(average, abs=0.01)


@pytest.mark.parametrize(
    ("name", "optimizer", "lr", "batch_size", "epochs"),
    [
        ("moredrop-bert-rte", "adam", 2e-5, 32, 3),
        ("moredrop-resnet18-cifar100", "sgd", 1e-2, 128, 200),
        ("moredrop-vit-cifar10", "sgd", 1e-2, 32, 50),
        ("moredrop-vit-cifar100", "sgd", 1e-2, 256, 50),
        ("moredrop-vit-imagenet", "adam", 1e-4, 64, 10),
        ("moredrop-vit-imagenet-rdrop", "adam", 1e-4, 64, 30),
    ],
)
def test_settings_that_the_paper_gives_are_not_marked_as_ours(
    name, optimizer, lr, batch_size, epochs
):
    preset = load_preset(name)
    given = {key: value for key, value in preset.settings.items() if key not in preset.ours}
    wanted = {"optimizer": optimizer, "lr": lr, "batch_size": batch_size, "epochs": epochs}
    assert wanted.items() <= given.items()
    assert {"schedule", "warmup", "weight_decay"} <= preset.ours


def test_settings_fit_their_task_and_name_no_data():
    hints = get_type_hints(Settings)
    for preset in PRESETS.values():
        values = {k: v for k, v in preset.settings.items() if k not in ("seeds", "baseline")}
        assert not values.keys() & {"eval", "test", "text", "label"}
        settings = Settings(train=Path("train"), method=preset.method, **values)
        task = {"bleu": "translation", "pearson": "regression"}.get(settings.metric)
        modality = "image" if family_of(preset) in families.VISION else "text"
        registry.check_flags(registry.find(task or "classification", modality), vars(settings))
        for key in values.keys() & {"optimizer", "schedule", "bleu_tokenize"}:
            assert values[key] in get_args(get_args(hints[key])[0])
        assert preset.settings["seeds"] >= 3
        assert preset.arm(preset.method) and preset.arm(preset.baseline)
        assert len({arm.method for arm in preset.arms}) == len(preset.arms)


@pytest.mark.parametrize("family", ["bert", "roberta", "vit", "resnet", "transformer"])
def test_every_arm_applies_to_its_kind_of_model(family):
    arms = {arm.method: arm for p in PRESETS.values() if family_of(p) == family for arm in p.arms}
    assert arms
    for arm in arms.values():
        with pytest.warns(td.TorchdropWarning, match="vanish") if vanishes(arm) else nullcontext():
            methods = td.parse(arm.method)
        assert arm.ours <= {field.name for method in methods for field in fields(method)}
        with td.apply(tiny_model(family), *methods) as handle:
            assert arm.method == "default" or any(site.rate > 0 for site in handle.sites)


def test_every_moredrop_row_has_both_gradient_forms():
    for preset in PRESETS.values():
        full = [arm for arm in rows(preset) if "moredrop" in arm.method]
        for arm in full:
            other = preset.arm(arm.method + STOP)
            assert (other.row, other.published, other.also) == (arm.row, arm.published, arm.also)
        assert len(preset.arms) == len(rows(preset)) + len(full)
        assert any(map(vanishes, preset.arms)) == any("alpha=2" in note for note in preset.notes)


def test_settings_that_do_not_carry_over_are_set_or_marked():
    for preset in PRESETS.values():
        if family_of(preset) == "vit":
            assert preset.baseline == "dropout:p=0.1"
            assert str(preset.settings["image_size"]) in preset.settings["model"]
        if preset.settings["metric"] == "bleu":
            assert preset.settings["bleu_tokenize"] == "none"
        for arm in preset.arms:
            assert ("weight" in arm.ours) == arm.method.startswith("rdrop")
            if re.match("unidrop|tokendropout", arm.method):
                assert "keep" in arm.ours or arm.method.endswith(("keep=0", "data=0"))


def test_the_grid_holds_every_p_and_alpha():
    grid = {arm.method for arm in rows(load_preset("moredrop-bert-rte-grid"))} - {"default"}
    rates, alphas = (0.1, 0.2, 0.3, 0.4, 0.5, 0.7, 0.9), (0.1, 0.5, 1, 2)
    assert grid == {f"moredrop:p={p},alpha={alpha}" for p in rates for alpha in alphas}


def test_no_block_hides_another_or_has_a_misspelt_key():
    folder = files("torchdrop.study.presets")
    contents = [tomllib.loads(f.read_text()) for f in folder.iterdir() if f.name.endswith(".toml")]
    keys = {"extends", "paper", "data", "inputs", "given", "ours", "notes", "headline", "rows"}
    for kind in "shared", "presets":
        blocks = [item for content in contents for item in content.get(kind, {}).items()]
        assert len(dict(blocks)) == len(blocks)
        for _, block in blocks:
            assert block.keys() <= keys
            for row in block.get("rows", {}).values():
                assert row.keys() <= {"method", "published", "also", "average", "ours", "over"}


def test_an_unknown_name_suggests_the_nearest():
    with pytest.raises(td.TorchdropError, match="Did you mean 'moredrop-bert-sst2'"):
        load_preset("moredrop-bert-sst-2")
