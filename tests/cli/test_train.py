import json
import shlex

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image
from sklearn.metrics import accuracy_score

from tests.tasks import tiny
from torchdrop.cli import main


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Runs `torchdrop train` in a folder that holds a model and data. Later flags win."""
    monkeypatch.chdir(tmp_path)
    tiny.save_text_model(tmp_path / "bert")
    tiny.write_reviews(tmp_path / "reviews.csv")
    base = "train --model ./bert --train reviews.csv --method default --out run --precision fp32"
    return lambda flags="": main(shlex.split(f"{base} {flags}"))


def result(tmp_path, name="run"):
    return json.loads((tmp_path / name / "result.json").read_text())


def plain_logits(folder, texts):
    model = hf.AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    with torch.no_grad():
        batch = tokenizer(list(texts), padding=True, truncation=True, return_tensors="pt")
        return model(**batch).logits, model.config.id2label


def test_a_run_learns_says_what_it_inferred_and_writes_its_folder(train, tmp_path, capsys):
    assert train("--method unidrop+moredrop --epochs 20 --lr 1e-2 --batch-size 16 --seed 3") == 0
    run, printed = result(tmp_path), capsys.readouterr()
    assert run["metrics"]["accuracy"] > 0.9
    assert run["rows"] == {"train": 48, "eval": 12, "test": 0}
    assert (run["format"], run["method"], run["seed"]) == (1, "unidrop+moredrop", 3)
    assert (run["task"], run["labels"]) == ("classification", ["bad", "fair", "good"])
    assert run["versions"]["transformers"] == hf.__version__
    assert "text 'text', label 'label'" in printed.out
    assert f"accuracy {run['metrics']['accuracy']:.4f}" in printed.out
    assert "60/60" in printed.err
    assert {f.name for f in (tmp_path / "run").iterdir()} == {
        "trained_rows.npz",
        "result.json",
        "history.jsonl",
        "answers.npz",
        "model",
    }
    last = json.loads((tmp_path / "run/history.jsonl").read_text().splitlines()[-1])
    assert (last["step"], last["eval_accuracy"]) == (60, run["metrics"]["accuracy"])
    assert last["gap"] == pytest.approx(last["sub_loss"] - last["dense_loss"], abs=1e-4)


@pytest.mark.parametrize(("family", "precision"), [("bert", "bf16"), ("gpt2", "fp32")])
def test_plain_transformers_gives_the_same_score(train, tmp_path, family, precision):
    tiny.save_text_model(tmp_path / family, family)
    # The eval file lacks the first class, and the length cuts some cues off.
    rows = [row for row in tiny.write_reviews(tmp_path / "eval.csv", seed=1) if row[1] != "bad"]
    (tmp_path / "eval.csv").write_text("\n".join(map(",".join, [("text", "label"), *rows])))
    flags = "--eval eval.csv --max-length 7 --epochs 12 --lr 1e-2"
    assert train(f"--model ./{family} --precision {precision} {flags}") == 0
    texts, labels = zip(*rows, strict=True)
    logits, names = plain_logits("run/model", texts)
    score = accuracy_score(labels, [names[i] for i in logits.argmax(-1).tolist()])
    assert 0.4 < score == result(tmp_path)["metrics"]["accuracy"] < 1


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_regression_learns_large_numbers_and_saves_them_unscaled(train, tmp_path, precision):
    prices = {"bad": 1000.5, "fair": 2000.5, "good": 3000.5}
    texts, truth = zip(*tiny.write_reviews(tmp_path / "p.csv", labels=prices), strict=True)
    flags = f"--epochs 20 --lr 1e-2 --precision {precision}"
    assert train(f"--train p.csv --eval p.csv --method rdrop {flags}") == 0
    predicted, scores = plain_logits("run/model", texts)[0].ravel(), result(tmp_path)["metrics"]
    assert scores["pearson"] > 0.9
    assert np.abs(predicted.numpy() - truth).mean() == pytest.approx(scores["mae"], rel=1e-4)


@pytest.mark.parametrize("model", ["scratch/vit", "./timm"])
def test_an_image_model_gives_the_same_score_through_a_pipeline(train, tmp_path, model):
    tiny.save_image_model(tmp_path / "timm", "timm")
    files = sorted(tiny.write_colours(tmp_path / "colours").rglob("*.png"))
    flags = "--train colours --eval colours --max-steps 45 --lr 3e-3 --batch-size 10"
    assert train(f"--model {model} {flags}") == 0
    classify = hf.pipeline("image-classification", "run/model", device="cpu")
    predicted = [answers[0]["label"] for answers in classify([Image.open(f) for f in files])]
    score = accuracy_score([file.parent.name for file in files], predicted)
    assert 0.9 < score == result(tmp_path)["metrics"]["accuracy"]


def test_both_texts_of_a_pair_reach_the_model(train, tmp_path):
    rows = tiny.write_reviews(tmp_path / "unused.csv")
    (tmp_path / "pairs.tsv").write_text("".join(f"{b}\tthe film\t{a}\n" for a, b in rows))
    flags = "--text 1 --text 2 --label 0 --epochs 25 --lr 1e-2 --limit 30 --batch-size 16"
    assert train(f"--train pairs.tsv {flags}") == 0
    assert result(tmp_path)["rows"]["train"] == 30
    assert result(tmp_path)["metrics"]["accuracy"] > 0.9


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--train review.csv", "Did you mean 'reviews.csv'"),
        ("--eval gone.csv", "gone.csv does not exist"),
        ("--label lable", "Did you mean 'label'? Its columns are: 0 'text', 1 'label'"),
        ("--text label --label 1", "different column"),
        ("--method unidorp", "unidrop"),
        ("--method moredrop:alhpa=1", "alpha"),
        ("--method dropout:p=1.5", "1.5"),
        ("--model ./nowhere", "no such folder"),
        ("--model .", "no config.json"),
        ("--metric pearson", "does not apply"),
        ("--task regression", "row 2: the label 'bad' is not a number"),
        ("--lr nan", "--lr must be a number above 0"),
        ("--batch-size 0", "--batch-size must be"),
        ("--seed -1", "--seed must be"),
        ("--task regresion", "Did you mean 'regression'"),
        ("--keep worst", "'best', 'last'"),
        ("--out reviews.csv", "it is a file"),
        ("--config gone.toml", "cannot be read"),
        ("--source text", "both --source and --target"),
        ("--source text --target label", "cannot translate"),
        ("--beams 4", "--beams is for translation tasks"),
        ("--augment crop", "--augment is for image tasks"),
        ("--augment corp", "Did you mean 'crop'"),
        ("--label-smoothing 1", "below 1"),
        ("--batch-size 4 --batch-tokens 99", "not both"),
        ("--model scratch/transformer", "pass --source and --target"),
        ("--lr 1e30 --batch-size 4", "NaN or infinite at step"),
    ],
)
def test_bad_input_gets_one_message_and_status_2(train, tmp_path, capsys, flags, message):
    assert train(flags) == 2
    error = capsys.readouterr().err
    assert message in error
    assert error.count("Error:") == 1
    assert not (tmp_path / "run").exists()


def test_a_method_that_fits_nowhere_is_refused(train, tmp_path, capsys):
    tiny.save_image_model(tmp_path / "timm", "timm")
    tiny.write_colours(tmp_path / "colours")
    assert train("--model ./timm --train colours --method tokendropout") == 2
    assert "TokenDropout" in capsys.readouterr().err


def test_a_finished_run_is_replaced_only_with_overwrite(train, tmp_path):
    assert [train("--max-steps 1"), train("--max-steps 2")] == [0, 2]
    assert train("--max-steps 2 --overwrite --method nonsense") == 2
    assert result(tmp_path)["steps"] == 1
    assert train("--max-steps 2 --overwrite --model run/model") == 0
    assert result(tmp_path)["steps"] == 2


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("c.toml", 'max-steps = 2\nlr = 1e-3\ntext = "text"\nlabel = 1\nseed = 9'),
        ("c.yaml", "max_steps: 2\nlr: 1e-3\ntext: [text]\nlabel: 1\nseed: 9"),
    ],
)
def test_a_config_file_gives_defaults_that_flags_override(train, tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert train(f"--config {name} --seed 4") == 0
    settings = result(tmp_path)["settings"]
    assert [settings[key] for key in ("max_steps", "lr", "text", "seed")] == [2, 1e-3, ["text"], 4]


@pytest.mark.parametrize(
    ("content", "message"),
    [("epoch = 2", "Did you mean 'epochs'"), ("batch_size = 2.5", "batch_size"), ("= 2", "parsed")],
)
def test_a_bad_config_file_is_named(train, tmp_path, capsys, content, message):
    (tmp_path / "c.toml").write_text(content)
    assert train("--config c.toml") == 2
    error = capsys.readouterr().err
    assert "c.toml" in error
    assert message in error


def test_a_result_file_as_config_repeats_the_run(train, tmp_path):
    assert train("--method unidrop --epochs 2 --seed 5") == 0
    assert main(["train", "--config", "run/result.json", "--out", "again"]) == 0
    weights = [
        (tmp_path / out / "model/model.safetensors").read_bytes() for out in ("run", "again")
    ]
    assert weights[0] == weights[1]


@pytest.mark.parametrize(
    ("stop", "status", "message"),
    [
        (KeyboardInterrupt(), 130, "same command again to resume"),
        (OSError(28, "No space left on device"), 1, "disk is full"),
        (torch.OutOfMemoryError("CUDA out of memory."), 1, "--batch-size"),
    ],
)
def test_a_stop_from_outside_gets_a_message(train, monkeypatch, capsys, stop, status, message):
    def progress(self, step, steps):
        if step == 3:
            raise stop

    monkeypatch.setattr("torchdrop.cli.terminal.Terminal.progress", progress)
    assert train("--epochs 2") == status
    assert message in capsys.readouterr().err


def test_each_eval_file_gets_its_own_scores_and_a_result_repeats_them(train, tmp_path, capsys):
    tiny.write_reviews(tmp_path / "same.csv", 30, seed=1)
    rotated = {"bad": "fair", "fair": "good", "good": "bad"}
    tiny.write_reviews(tmp_path / "other.csv", 21, seed=1, labels=rotated)
    assert train("--eval same.csv --eval other.csv --epochs 15 --lr 1e-2") == 0
    run = result(tmp_path)
    (other,) = run["other_evals"]
    assert (run["rows"]["eval"], other["rows"], other["path"]) == (30, 21, "other.csv")
    assert other["metrics"]["accuracy"] < 0.2 < 0.8 < run["metrics"]["accuracy"]
    assert "(other.csv)" in capsys.readouterr().out
    assert train("--config run/result.json --out again --max-steps 1") == 0
    assert result(tmp_path, "again")["other_evals"][0]["rows"] == 21


def test_imbalanced_classes_get_macro_f1_and_a_table_per_class(train, tmp_path, capsys):
    rows = ["text,label", *["the film,usual"] * 45, *["awful plot,rare"] * 5]
    (tmp_path / "skewed.csv").write_text("\n".join(rows))
    flags = "--class-weight balanced --epochs 15 --lr 1e-2 --copies anywhere"
    assert train(f"--train skewed.csv {flags}") == 0
    run = result(tmp_path)
    assert run["metric"] == "f1_macro"
    assert run["per_class"][0] == {"label": "rare", "precision": 1, "recall": 1, "f1": 1, "rows": 1}
    table = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["usual", "1.000", "1.000", "1.000", "9"] in table


@pytest.mark.parametrize(
    ("entry", "flags", "expected"),
    [
        ("max-steps: 9", ["--epochs", "2"], {"max_steps": None, "epochs": 2}),
        ("batch-tokens: 9", ["--batch-size", "2"], {"batch_tokens": None, "batch_size": 2}),
        ("batch-size: 9", ["--batch-tokens", "2"], {"batch_size": None, "batch_tokens": 2}),
        ("max-steps: 9", [], {"max_steps": 9}),
    ],
)
def test_a_flag_wins_over_its_rival_in_a_config_file(tmp_path, monkeypatch, entry, flags, expected):
    seen = {}

    def run(settings, *_, **__):
        seen.update(settings.to_json())
        raise SystemExit(0)

    monkeypatch.setattr("torchdrop.training.run.run", run)
    (tmp_path / "c.yaml").write_text(f"model: m\ntrain: t\nmethod: none\nout: o\n{entry}\n")
    assert main(["train", "--config", str(tmp_path / "c.yaml"), *flags]) == 0
    assert expected.items() <= seen.items()
