import csv
import io
import json
import shlex
import shutil
from contextlib import chdir
from datetime import datetime
from pathlib import Path

import openpyxl
import pytest
import sacrebleu
import sentencepiece
import torch
import transformers as hf

from tests.tasks import tiny
from torchdrop.cli import main

RUNS = {
    "text": "--model ./bert --train reviews.csv --method unidrop --epochs 10",
    "tags": "--model ./bert --train tagged.jsonl --method default --epochs 35 "
    "--class-weight balanced",
    "price": "--model ./bert --train prices.csv --eval prices.csv --method default --max-steps 6",
    "image": "--model scratch/resnet18-quarter --train colours --method default --max-steps 30 "
    "--batch-size 8",
    "words": "--model scratch/transformer --train numbers --eval new --source de --target en "
    "--method unidrop --max-steps 24 --batch-tokens 150 --lr 1e-3 --beams 3",
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("predict")
    tiny.save_text_model(root / "bert")
    tiny.write_reviews(root / "reviews.csv")
    tiny.write_reviews(root / "prices.csv", labels={"bad": 100.5, "fair": 200.5, "good": 300.5})
    tiny.write_tagged(root / "tagged.jsonl")
    tiny.write_colours(root / "colours")
    tiny.write_parallel(root / "numbers", 200)
    tiny.write_parallel(root / "new", 12, seed=1)
    return root


@pytest.fixture
def predict(root, capsys):
    """Trains the named run on first use, and returns the rows that `predict` prints."""

    def predict(run, flags, status=0):
        if run in RUNS and not Path(run).exists():
            assert (
                main(shlex.split(f"train --lr 1e-2 --precision fp32 {RUNS[run]} --out {run}")) == 0
            )
        capsys.readouterr()
        assert main(shlex.split(f"predict {run} {flags}")) == status
        printed = capsys.readouterr()
        return printed.err if status else list(csv.DictReader(io.StringIO(printed.out)))

    with chdir(root):
        yield predict


def column(rows, name, kind=str):
    return [kind(row[name]) for row in rows]


def test_rows_keep_their_order_and_get_the_label_and_confidence_of_a_pipeline(predict):
    rows = predict("text", "reviews.csv --batch-size 7")
    given = list(csv.DictReader(Path("reviews.csv").read_text().splitlines()))
    assert list(rows[0]) == ["text", "label", "prediction", "confidence"]
    assert column(rows, "text") == column(given, "text")
    plain = hf.pipeline("text-classification", "text/model", device="cpu")(column(rows, "text"))
    assert column(rows, "prediction") == column(plain, "label")
    assert column(rows, "confidence", float) == pytest.approx(
        column(plain, "score", float), abs=1e-5
    )


def test_texts_that_are_cut_or_mostly_unknown_are_noted(predict, capsys):
    predict("text", "reviews.csv")
    Path("odd.csv").write_text("text\n" + "καλή ταινία " * 20 + "\ngreat\n", encoding="utf-8")
    assert main(["predict", "text", "odd.csv"]) == 0
    said = " ".join(capsys.readouterr().err.split())
    assert "odd.csv: cut 1 text(s) to 32 tokens" in said
    assert "30 of 35 tokens are unknown" in said


def test_samples_add_an_uncertainty_that_follows_the_seed_and_change_nothing_else(predict):
    rows = predict("text", "reviews.csv --samples 4")
    assert rows == predict("text", "reviews.csv --samples 4")
    assert rows != predict("text", "reviews.csv --samples 4 --seed 1")
    assert all(0 < float(row.pop("uncertainty")) < 1.1 for row in rows)
    assert rows == predict("text", "reviews.csv")


def test_an_empty_row_keeps_its_place_and_a_formula_stays_text(predict):
    Path("odd.csv").write_text("prediction,text\nx,=1+1 great\ny,\nz,awful\n")
    predict("text", "odd.csv --out answers/odd.csv")
    rows = list(csv.DictReader(Path("answers/odd.csv").read_text().splitlines()))
    assert column(rows, "text") == ["'=1+1 great", "", "awful"]
    assert column(rows, "input_prediction") == ["x", "y", "z"]
    assert column(rows, "prediction", bool) == [True, False, True]


def test_an_input_that_goes_by_another_name_is_not_replaced(predict):
    book = openpyxl.Workbook()
    book.active.append(["great"])
    book.save("book.xlsx")
    assert "is the input" in predict("text", "book.xlsx#Sheet --out book.xlsx", status=2)
    Path("few.de.txt").write_text("eins\n")
    assert "is the input" in predict("words", "few --out few.de.txt", status=2)


def test_several_labels_a_row_are_learnt_and_come_back_as_a_list(predict):
    predict("tags", "tagged.jsonl --samples 2 --out tags.jsonl")
    rows = [json.loads(line) for line in Path("tags.jsonl").read_text().splitlines()]
    assert sum(row["prediction"] == row["labels"] for row in rows) > 0.8 * len(rows)
    assert json.loads(Path("tags/result.json").read_text())["metrics"]["f1_macro"] > 0.9


def test_numbers_and_their_spread_are_in_the_users_units(predict):
    rows = predict("price", "prices.csv --samples 5")
    errors = [abs(float(row["prediction"]) - float(row["label"])) for row in rows]
    mae = json.loads(Path("price/result.json").read_text())["metrics"]["mae"]
    assert sum(errors) / len(errors) == pytest.approx(mae, rel=1e-4)
    assert 1 < sum(column(rows, "uncertainty", float)) / len(rows) < 100
    assert set(column(rows, "confidence")) == {""}


def test_a_folder_or_one_image_is_labelled_and_an_unreadable_one_keeps_its_row(predict):
    tiny.write_colours(Path("photos"), 2)
    Path("photos/a.png").write_text("not found")
    bad, *rows = predict("image", "photos")
    assert (bad["image"], bad["prediction"]) == (str(Path("photos/a.png")), "")
    assert column(rows, "prediction") == [Path(row["image"]).parent.name for row in rows]
    (one,) = predict("image", "photos/red/0.png --samples 3 --method spatialdropout")
    assert (one["prediction"], float(one["uncertainty"]) > 0) == ("red", True)


def test_translations_give_the_bleu_of_the_run_and_plain_transformers_gives_them_too(predict):
    predict("words", "new.de --out new.txt")
    written, references = (Path(name).read_text().splitlines() for name in ("new.txt", "new.en"))
    result, bleu = json.loads(Path("words/result.json").read_text()), sacrebleu.BLEU()
    assert 0 < bleu.corpus_score(written, [references]).score == result["metrics"]["bleu"]
    assert result["bleu_signature"] == str(bleu.get_signature())
    assert {word for line in written for word in line.split()} <= set(tiny.NUMBERS.values())
    model = hf.AutoModelForSeq2SeqLM.from_pretrained("words/model")
    tokenizer = hf.AutoTokenizer.from_pretrained("words/model")
    batch = tokenizer(Path("new.de").read_text().splitlines()[0], return_tensors="pt")
    (plain,) = model.generate(**batch, max_length=30)
    assert tokenizer.decode(plain, skip_special_tokens=True).startswith(written[0])
    assert written == column(predict("words", "new.de --batch-size 1"), "prediction")


def test_a_translations_confidence_is_the_geometric_mean_of_its_tokens(predict):
    rows = predict("words", "new --samples 2")
    model = hf.AutoModelForSeq2SeqLM.from_pretrained("words/model")
    tokenizer = hf.AutoTokenizer.from_pretrained("words/model")
    for row in rows[:4]:
        batch = tokenizer(row["text"], text_target=row["prediction"], return_tensors="pt")
        with torch.no_grad():
            assert float(row["confidence"]) == pytest.approx(
                model(**batch).loss.neg().exp().item(), 1e-4
            )
        assert float(row["uncertainty"]) > 0


@pytest.mark.parametrize(
    ("run", "flags", "message"),
    [
        ("nowhere", "reviews.csv", "no such folder"),
        ("bert", "reviews.csv", "no result.json"),
        ("text", "review.csv", "Did you mean 'reviews.csv'"),
        ("text", "colours", "reads text"),
        ("image", "reviews.csv", "reads images"),
        ("text", "reviews.csv --out reviews.csv", "is the input"),
        ("text", "reviews.csv --out text/history.jsonl", "part of the run"),
        ("text", "reviews.csv --out a.pdf", "must end in .csv"),
        ("text", f"reviews.csv --out {'a' * 300}.csv", "name too long"),
        ("text", "reviews.csv --samples 1", "--samples"),
        ("text", "reviews.csv --beams 2", "is for translation"),
        ("image", "colours --samples 2", "choose a noise with --method"),
    ],
)
def test_bad_input_gets_one_message_and_status_2(predict, run, flags, message):
    error = predict(run, flags, status=2)
    assert message in error
    assert error.count("Error:") == 1


def test_top_adds_the_likeliest_labels_in_order(predict):
    rows = predict("text", "reviews.csv --top 9")
    assert list(rows[0])[4:] == [f"{n}_{k}" for k in (1, 2, 3) for n in ("label", "probability")]
    for row in rows:
        chances = [float(row[f"probability_{k}"]) for k in (1, 2, 3)]
        assert chances == sorted(chances, reverse=True)
        assert (sum(chances), chances[0]) == pytest.approx((1, float(row["confidence"])))
        assert row["label_1"] == row["prediction"]
    for row in predict("tags", "tagged.jsonl --top 3"):
        likely = {row[f"label_{k}"] for k in (1, 2, 3) if float(row[f"probability_{k}"]) > 0.5}
        assert likely == set(row["prediction"].split("|")) - {""}


def test_rows_below_a_confidence_are_left_unanswered_and_counted(predict, capsys):
    plain = predict("text", "reviews.csv")
    least = sorted(column(plain, "confidence", float))[20]
    unsure = [row for row in plain if float(row["confidence"]) < least]
    assert main(["predict", "text", "reviews.csv", "--abstain-below", str(least)]) == 0
    printed = capsys.readouterr()
    assert f"Left {len(unsure)} of 60 rows unanswered" in printed.err
    expected = [row | {"prediction": ""} if row in unsure else row for row in plain]
    assert list(csv.DictReader(io.StringIO(printed.out))) == expected != plain


@pytest.mark.parametrize(
    ("run", "flags", "cause"),
    [
        ("price", "prices.csv --top 2", "text regression"),
        ("words", "new.de --abstain-below 0.5", "translation"),
        ("text", "reviews.csv --top 0", "1 or more"),
        ("text", "reviews.csv --top 2 --out top.txt", "no room"),
        ("text", "reviews.csv --abstain-below 80", "from 0 to 1"),
        ("text", "reviews.csv --abstain-below nan", "from 0 to 1"),
    ],
)
def test_top_and_abstaining_refuse_what_they_cannot_do(predict, run, flags, cause):
    assert cause in predict(run, flags, status=2)


def test_a_run_from_a_probe_has_a_card_and_predicts_as_it_was_scored(predict):
    data = "--train reviews.csv --eval reviews.csv --max-steps 2"
    assert main(f"train --model ./bert {data} --method rdrop --head probe --out probe".split()) == 0
    rows = predict("probe", "reviews.csv --samples 2")
    right = sum(row["prediction"] == row["label"] for row in rows) / len(rows)
    assert right == json.loads(Path("probe/result.json").read_text())["metrics"]["accuracy"] > 0.85
    assert "trust_remote_code=True" in Path("probe/model/README.md").read_text()


def test_json_values_come_back_as_they_were_written(predict):
    row = (
        '{"id": 12345678901234567890, "price": 1.10, "ok": true, "none": null, "tags": [1, "a"], '
        '"empty": [], "meta": {"n": 3e0}, "text": " good  film "'
    )
    Path("typed.jsonl").write_text(f"{row}}}\n" * 2)
    predict("text", "typed.jsonl --out typed-out.jsonl")
    assert Path("typed-out.jsonl").read_text().startswith(f'{row}, "prediction": ')


def test_a_workbooks_values_keep_their_types_and_formats(predict):
    book, values = openpyxl.Workbook(), [1.5, 7, True, datetime(2024, 5, 17), "007", " good film"]
    for row in (["price", "count", "paid", "day", "code", "text"], values, values):
        book.active.append(row)
    book.active["A2"].number_format = "0.00%"
    book.save("typed.xlsx")
    predict("text", "typed.xlsx --out typed-out.xlsx")
    cells = openpyxl.load_workbook("typed-out.xlsx").active[2][:6]
    assert [(cell.value, type(cell.value)) for cell in cells] == [(v, type(v)) for v in values]
    assert cells[0].number_format == "0.00%"


def test_a_csv_files_cells_keep_their_spaces(predict):
    Path("spaced.csv").write_text("code,text\n 007 ,good film \n1.10,  bad film\n")
    rows = predict("text", "spaced.csv")
    assert column(rows, "code") == [" 007 ", "1.10"]
    assert column(rows, "text") == ["good film ", "  bad film"]


@pytest.mark.parametrize("key", ["modality", "columns", "settings", "labels", "metrics"])
def test_an_edited_result_gives_one_message(predict, key, capsys):
    predict("text", "reviews.csv")
    shutil.copytree("text", f"edited-{key}")
    result = json.loads(Path("text/result.json").read_text())
    Path(f"edited-{key}/result.json").write_text(json.dumps(result | {key: 3}))
    if key == "metrics":
        assert main(["report", f"edited-{key}"]) == 2
        assert "not as torchdrop wrote them" in capsys.readouterr().err
    else:
        assert f"{key!r} is missing" in predict(f"edited-{key}", "reviews.csv", status=2)


@pytest.mark.parametrize("way", ["by name", "from elsewhere", "by a link", "renamed", "edited"])
def test_the_training_file_is_never_replaced(predict, root, tmp_path, way):
    predict("text", "reviews.csv")
    (tmp_path / "new.csv").write_text("text\ngood\n")
    out = root / "reviews.csv" if way in ("by name", "from elsewhere") else tmp_path / "other.csv"
    if way == "by a link":
        out.symlink_to(root / "reviews.csv")
    elif way == "renamed":
        shutil.copy(root / "reviews.csv", out)
    elif way == "edited":
        (out := tmp_path / "reviews.csv").write_text("my,columns\n1,2\n")
    before = out.read_bytes()
    with chdir(root if way == "by name" else tmp_path):
        assert "Choose another file" in predict(root / "text", f"{tmp_path}/new.csv --out {out}", 2)
    assert out.read_bytes() == before


def test_an_earlier_prediction_is_replaced_and_a_file_in_the_input_folder_is_not(predict, tmp_path):
    for _ in range(2):
        predict("text", f"reviews.csv --out {tmp_path}/reviews.csv")
    (tmp_path / "texts").mkdir()
    (tmp_path / "texts" / "a.txt").write_text("good")
    assert "is in the input" in predict("text", f"{tmp_path}/texts --out {tmp_path}/texts/a.txt", 2)


@pytest.mark.parametrize(
    "content",
    [
        "id\n1001\n1002\n",
        "id,body\n1001,\n1002,\n",
        "who,body\nAda King,\nBo Li,\n",
        "id,created\n1,2024-01-02\n2,2024-01-03\n",
        "when\n2 Jan 2024 10:30 am\n3 March 2024 11:00 pm\n",
        "ref,mail\nTK-1,a@example.org\nTK-2,b@example.org\n",
        "0b5c9f1e-77aa-4c1b\n9d2e41aa-1f0c-4e77\n",
    ],
)
def test_ids_and_dates_are_not_labelled(predict, tmp_path, content):
    (tmp_path / "new.csv").write_text(content)
    assert "--text" in predict("text", f"{tmp_path}/new.csv", 2)


def test_codes_are_labelled_if_their_column_is_named(predict, tmp_path):
    (tmp_path / "new.csv").write_text("id,code\n1,X1\n2,X2\n")
    assert all(row["prediction"] for row in predict("text", f"{tmp_path}/new.csv --text code"))


def test_row_n_of_the_output_is_row_n_of_the_input(predict, tmp_path):
    rows = [["", ""], ["good", "+44 20 7946 0958"], ["", ""], [], ["bad", "-5%"], ["", ""]]
    (tmp_path / "new.csv").write_text("text,x\n" + "".join(",".join(r) + "\n" for r in rows) + "\n")
    book = openpyxl.Workbook()
    for number, row in enumerate([["text", "x"], *rows[:5]], 1):
        for column, value in enumerate(row, 1):
            book.active.cell(number, column, value or None)
    book.save(tmp_path / "new.xlsx")
    for name, count in (("new.csv", 6), ("new.xlsx", 5)):
        found = predict("text", str(tmp_path / name))
        assert [[row["text"], row["x"]] for row in found] == [r or ["", ""] for r in rows[:count]]
        assert [bool(row["prediction"]) for row in found] == [any(row) for row in rows[:count]]


def test_others_can_read_the_weights_if_they_can_read_the_result(predict, root):
    predict("text", "reviews.csv")
    modes = {(root / "text" / f).stat().st_mode for f in ("result.json", "model/model.safetensors")}
    assert len(modes) == 1


def test_a_model_in_the_layout_of_opus_mt_trains_and_translates(predict, root, tmp_path):
    lines = [
        *Path("numbers.de").read_text().splitlines(),
        *Path("numbers.en").read_text().splitlines(),
    ]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_prefix=str(tmp_path / "s"), vocab_size=60,
        hard_vocab_limit=False, minloglevel=2,
    )  # fmt: skip
    pieces = [line.split("\t")[0] for line in (tmp_path / "s.vocab").read_text().splitlines()]
    (tmp_path / "vocab.json").write_text(
        json.dumps({p: i for i, p in enumerate([*pieces, "<pad>"])})
    )
    files = [str(tmp_path / name) for name in ("s.model", "s.model", "vocab.json")]
    hf.MarianTokenizer(*files, source_lang="de", target_lang="en").save_pretrained(
        tmp_path / "opus"
    )
    each = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    sizes = {f"{side}_{k}": v for side in ("encoder", "decoder") for k, v in each.items()}
    ids = {"pad_token_id": len(pieces), "decoder_start_token_id": len(pieces), "eos_token_id": 2}
    config = hf.MarianConfig(vocab_size=len(pieces) + 1, d_model=8, **sizes, **ids)
    hf.MarianMTModel(config).save_pretrained(tmp_path / "opus")
    flags = f"--model {tmp_path}/opus --source de --target en --method default --max-steps 1"
    assert main(shlex.split(f"train --train new {flags} --beams 1 --out {tmp_path}/run")) == 0
    assert len(predict(tmp_path / "run", "new.de")) == 12
