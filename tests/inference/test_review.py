import io
import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import torchdrop as td
from tests.inference.conftest import STARS, read, reviews, sentences, stored, write
from torchdrop.data.readers import read_table
from torchdrop.inference.next_rows import choose_rows
from torchdrop.tasks.predictor import RowPrediction
from torchdrop.tasks.registry import load_corpus


@pytest.fixture
def frozen(setups, tmp_path):
    def frozen(data, model="bert", **flags):
        td.study.fit(
            data, model=setups[model].model, fine_tune=False, out=tmp_path / "run", **flags
        )
        return tmp_path / "run"

    return frozen


def rows_of(path, **flags):
    train = load_corpus(path, **flags).splits["train"]
    return sorted(zip(train.contents(), train.targets, strict=True))


@pytest.mark.parametrize("names", [dict(zip(STARS, STARS, strict=True)), STARS])
def test_wrong_labels_come_first_with_the_users_columns(names, frozen, command, tmp_path):
    rows = [[f"T-{i}", text, names[label]] for i, (text, label) in enumerate(reviews(90))]
    for i in 0, 30, 60:
        rows[i][2] = names["good"]
    rows.append(["T-90", "it has no label yet", ""])
    run = frozen(write(tmp_path / "a.csv", rows, ("ticket", "message", "team")))
    command("review", run, "--out", tmp_path / "review.csv")
    found = read(tmp_path / "review.csv")
    assert list(found[0]) == ["ticket", "message", "team", "suggested_label", "label_probability"]
    assert {row["ticket"] for row in found[:3]} == {"T-0", "T-30", "T-60"}
    suggested = found[0]["suggested_label"]
    assert float(suggested) < 2.5 if names is STARS else suggested == "bad"
    chances = [float(row["label_probability"]) for row in found[:-1]]
    assert chances == sorted(chances) and chances[0] < 0.05 and 0.9 < chances[-1] <= 1
    assert (len(found), found[-1]["ticket"], found[-1]["label_probability"]) == (91, "T-90", "")


@pytest.mark.parametrize("ending", [".csv", ".xlsx", ".jsonl"])
@pytest.mark.parametrize("kind", ["tuned", "multilabel", "tokens", "vit"])
def test_the_file_is_read_as_the_training_data_was(kind, ending, run_of, command, tmp_path):
    command("review", run_of(kind), "--out", out := tmp_path / "deeper" / f"review{ending}")
    assert rows_of(out) == rows_of(Path(stored(run_of(kind))["settings"]["train"]))


@pytest.mark.parametrize("header", [("message", "team"), None])
@pytest.mark.parametrize("ending", [".csv", ".tsv", ".xlsx"])
def test_formulas_stay_text_and_come_back_unchanged(header, ending, frozen, command, tmp_path):
    labels = {"bad": "-ve", "fair": "=", "good": "+ve"}
    starts = ["=1+1 ", "- ", "'quoted' ", ""] * 10
    rows = [(s + text, labels[label]) for s, (text, label) in zip(starts, reviews(40), strict=True)]
    run = frozen(data := write(tmp_path / "a.csv", rows, header))
    command("review", run, "--out", out := tmp_path / f"review{ending}")
    assert rows_of(out) == rows_of(data)
    assert ending == ".xlsx" or "\n=" not in out.read_text()


def test_spans_and_images_inside_a_table_come_back(frozen, command, tmp_path):
    lines = []
    for words, tags in sentences(30):
        at = next(i for i, tag in enumerate(tags) if tag != "O")
        start = len(" ".join([*words[:at], ""]))
        lines.append(
            {"text": " ".join(words), "label": [[start, start + len(words[at]), tags[at][2:]]]}
        )
    (spans := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, lines)))
    command("review", frozen(spans), "--out", tmp_path / "spans.csv")
    assert rows_of(tmp_path / "spans.csv") == rows_of(spans)
    assert "[bad: awful]" in (tmp_path / "spans.csv").read_text()

    images, noise = [], np.random.default_rng(0).integers(0, 255, (12, 8, 8, 3), np.uint8)
    for pixels in noise:
        Image.fromarray(pixels).save(buffer := io.BytesIO(), "PNG")
        images.append(buffer.getvalue())
    pq.write_table(
        pa.table({"image": images, "label": ["a", "b"] * 6}), table := tmp_path / "a.parquet"
    )
    command("review", frozen(table, "vit", overwrite=True), "--out", tmp_path / "images.csv")
    assert rows_of(tmp_path / "images.csv") == rows_of(table)


def test_a_run_of_train_is_reviewed_on_all_its_rows(run_of, command, tmp_path):
    command("review", run_of("train"), "--out", tmp_path / "a.csv")
    found = read(tmp_path / "a.csv")
    assert len(found) == 45 and all(row["suggested_label"] == row["label"] for row in found[5:])


def test_a_changed_or_missing_file_and_edits_are_protected(frozen, command, tmp_path):
    run = frozen(data := write(tmp_path / "a.csv", rows := reviews(30)))
    moved, out = shutil.copy(data, tmp_path / "b.csv"), tmp_path / "review.csv"
    assert "the run's --train" in command("review", run, "--out", data, "--overwrite", status=2)
    for changed in rows[1:], [(rows[0][0], "good"), *rows[1:]], [(rows[0][0], "new"), *rows[1:]]:
        write(data, changed)
        assert "has changed since" in command("review", run, "--out", out, status=2)
    data.unlink()
    assert "Pass them as --train" in command("review", run, "--out", out, status=2)
    command("review", run, "--out", out, "--train", moved)
    out.write_text("edited")
    assert "may hold edits" in command("review", run, "--out", out, "--train", moved, status=2)
    assert out.read_text() == "edited"


def test_the_next_rows_are_new_and_go_back_into_fit_with_the_old(run_of, command, tmp_path):
    old, new = reviews(45), reviews(30, 1)
    pool = [(i, text) for i, (text, _) in enumerate([*old[:10], *new, *new])]
    unlabelled = write(tmp_path / "pool.csv", pool, ("id", "text"))
    flags = ["review", run_of("text"), "--unlabelled", unlabelled, "--count"]
    assert "only 30 rows" in command(*flags, 99, "--out", tmp_path / "all.csv")
    assert sorted(int(row["id"]) for row in read(tmp_path / "all.csv")) == list(range(10, 40))

    command(*flags, 4, "--with-training-rows", "--out", out := tmp_path / "next.csv")
    found = read(out)
    assert [row["label"] for row in found] == [""] * 4 + [label for _, label in old]
    for row in found[:4]:
        row["label"] = dict(new)[row["text"]]
    write(out, [row.values() for row in found], list(found[0]))
    assert {(text, label) for (text,), label in rows_of(out)} - set(old) <= set(new)
    assert len(rows_of(out)) == 49


@pytest.mark.parametrize("kind", ["regression", "multilabel", "tokens", "vit"])
def test_the_next_rows_are_chosen_for_other_tasks(kind, run_of, command, tmp_path):
    pool = write(tmp_path / "pool.csv", [(text,) for text, _ in reviews(20, 5)], ("text",))
    if kind == "vit":
        (pool := tmp_path / "pool").mkdir()
        for i, pixels in enumerate(
            np.random.default_rng(5).integers(0, 255, (9, 8, 8, 3), np.uint8)
        ):
            Image.fromarray(pixels).save(pool / f"{i}.png")
    command(
        "review", run_of(kind), "--unlabelled", pool, "--count", 3, "--out", tmp_path / "a.xlsx"
    )
    table = read_table(tmp_path / "a.xlsx")
    assert len(set(table.columns[0].cells)) == 3 and not any(table.columns[-1].cells)


def test_the_chosen_rows_are_uncertain_and_unlike_each_other():
    def row(chance, direction):
        chances = np.array([chance, 1 - chance])
        return RowPrediction("a", chance, probabilities=chances, vector=np.eye(4)[direction])

    rows = [row(0.5, 0)] * 20 + [row(0.6, 1)] * 5 + [row(0.7, 2)] * 5 + [row(0.99, 3)] * 50
    assert [own.confidence for own in choose_rows(enumerate(rows), 3).values()] == [0.5, 0.6, 0.7]


def test_the_rows_in_another_format_get_the_same_verdicts(run_of, command, tmp_path):
    lines = (json.dumps({"text": text, "label": label}) for text, label in reviews(45))
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    command("review", run_of("tuned"), "--out", tmp_path / "a.csv")
    command("review", run_of("tuned"), "--out", tmp_path / "b.csv", "--train", tmp_path / "a.jsonl")
    assert read(tmp_path / "a.csv") == read(tmp_path / "b.csv")


def test_suggestions_can_be_copied_into_the_label_column(run_of, frozen, command, tmp_path):
    rows = read(Path(stored(run_of("multilabel"))["settings"]["train"]))
    data = write(
        tmp_path / "a.csv", [(row["text"], row["label"].replace("|", "; ")) for row in rows]
    )
    command("review", frozen(data), "--out", out := tmp_path / "b.csv")
    rows = [
        (row["text"], row["suggested_label" if i % 2 else "label"])
        for i, row in enumerate(read(out))
    ]
    assert load_corpus(write(out, rows)).classes == ["bad", "fair", "good"]
    with pytest.raises(td.TorchdropError, match="other rows use another mark"):
        load_corpus(write(out, [*rows, ("it was great", "good|bad")]), task="multilabel")

    command("review", run_of("tokens"), "--out", tmp_path / "words.csv")
    assert all(
        list(row.values())[1] == row["suggested_label"]
        for row in read(tmp_path / "words.csv")[-20:]
    )


def test_the_printed_command_fits_the_same_columns_and_skips_empty_rows(frozen, command, tmp_path):
    rows = [
        (text, *("x" if label == name else "" for name in ("bad", "good")))
        for text, label in reviews(30)
    ]
    run = frozen(write(tmp_path / "a.csv", rows, ("message", "bad", "good")), label=["bad", "good"])
    pool = write(
        tmp_path / "b.csv", [(text, "web") for text, _ in reviews(9, 1)], ("message", "text")
    )
    flags = ["--unlabelled", pool, "--with-training-rows", "--out", tmp_path / "c.csv"]
    command(
        *shlex.split(re.search(r"torchdrop (fit .*-reviewed)", command("review", run, *flags))[1])
    )
    result = stored(tmp_path / "run-reviewed")
    assert (result["columns"]["inputs"], result["rows"]["train"]) == (["message"], 30)
