import csv
import json
import random
from functools import cache

import pytest

import torchdrop as td
from tests.tasks import tiny
from tests.tasks.test_probe import declare_pooling
from tests.training.conftest import setups  # noqa: F401
from torchdrop.cli import main
from torchdrop.study.fitting import refit, search, trials

STARS = {"bad": 1.5, "fair": 3, "good": 4.5}


def write(path, rows, header=("text", "label")):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([*([header] if header else []), *rows])
    return path


def read(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def reviews(count, seed=0):
    """Rows that are not near copies of each other, with a cue that gives the label away."""
    rng, labels = random.Random(seed), list(tiny.CUES) * count
    return [
        (" ".join([*rng.choices(tiny.FILLER, k=20), *[tiny.CUES[label]] * 6]), label)
        for label in labels[:count]
    ]


def sentences(count, seed=0):
    """Words and tags. The cues are the entities."""
    rng, rows = random.Random(seed), []
    for i in range(count):
        words, label = rng.choices(tiny.FILLER, k=20), list(tiny.CUES)[i % 2]
        words[rng.randrange(20)] = tiny.CUES[label]
        rows.append((words, ["O" if word in tiny.FILLER else f"B-{label}" for word in words]))
    return rows


def write_data(kind, folder, seed=0):
    """Write labelled rows for a kind of run, and return their path."""
    folder.mkdir(parents=True, exist_ok=True)
    rows, rng = reviews(45, seed), random.Random(seed)
    if kind == "regression":
        return write(folder / "stars.csv", [(text, STARS[label]) for text, label in rows])
    if kind == "multilabel":
        joined = [
            (f"{a} {b}", f"{x}|{y}") for (a, x), (b, y) in (rng.sample(rows, 2) for _ in rows)
        ]
        return write(folder / "tags.csv", joined)
    if kind in ("document", "pair", "cross-encoder"):
        triples = [(" ".join(rng.choices(tiny.FILLER, k=3)), *row) for row in rows]
        return write(folder / "two.csv", triples, ("subject", "body", "label"))
    if kind == "tokens":
        lines = (
            "".join(f"{w}\t{t}\n" for w, t in zip(*row, strict=True)) for row in sentences(40, seed)
        )
        (folder / "words.conll").write_text("\n".join(lines))
        return folder / "words.conll"
    if kind in ("vit", "timm"):
        return tiny.write_colours(folder / "colours")
    if kind == "translation":
        tiny.write_parallel(folder / "numbers", 20, seed)
        return folder / "numbers"
    return write(folder / "reviews.csv", rows)


@pytest.fixture(scope="session")
def run_of(setups, tmp_path_factory):  # noqa: F811
    """Returns the folder of a finished run of some kind. No test may change it."""

    @cache
    def run_of(kind):
        root = tmp_path_factory.mktemp("run")
        data, out, model = write_data(kind, root), root / "out", setups["bert"].model
        flags = {"fine_tune": False}
        if kind in ("train", "translation"):
            model = setups["t5"].model if kind == "translation" else model
            more = (
                ["--source", "de", "--target", "en", "--beams", "1"]
                if kind == "translation"
                else []
            )
            words = ["train", "--train", data, "--model", model, "--out", out, *more]
            assert main([*map(str, words), "--method", "none", "--max-steps", "3"]) == 0
            return out
        if kind in ("vit", "timm"):
            model = setups[kind].model
        elif kind == "tuned":
            flags = {"max_steps": 6, "lr": 3e-3, "prefix": "it "}
        elif kind in ("document", "pair", "cross-encoder"):
            model = declare_pooling(tiny.save_text_model(root / "m"), {"pooling_mode": "mean"})
            flags |= {"read_as": kind, "prefix": "it "}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(search, "MOST_TRIALS", 1)
            patch.setattr(refit, "MOST_SEEDS", 1)
            patch.setattr(trials, "is_clearly_better", lambda *_: False)
            td.study.fit(data, model=model, out=out, budget="1h", precision="fp32", **flags)
        return out

    return run_of


def stored(run):
    return json.loads((run / "result.json").read_bytes())


@pytest.fixture
def command(capsys):
    """Runs a command, checks its exit status, and returns what it printed on one line."""

    def command(*words, status=0):
        capsys.readouterr()
        ended = main(list(map(str, words)))
        printed = " ".join("".join(capsys.readouterr()).split())
        assert ended == status, printed
        return printed

    return command
