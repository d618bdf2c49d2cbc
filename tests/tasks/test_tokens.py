import csv
import json
import random
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers as hf

from tests.tasks import tiny
from torchdrop.cli import main
from torchdrop.inference.prediction import PredictionRequest, predict
from torchdrop.scoring.answers import unpack
from torchdrop.settings import Settings
from torchdrop.tasks.metrics import score_answers
from torchdrop.tasks.registry import load_corpus, task_of
from torchdrop.tasks.tokens.scoring import compare_entities, type_table
from torchdrop.tasks.tokens.windows import WindowCutter
from torchdrop.tasks.tokens.words import find_words
from torchdrop.training.reporter import Reporter
from torchdrop.training.run import run
from torchdrop.training.setup import set_up

# "okay.it" has three pieces, and the soft hyphen has none.
PHRASES = [
    *([(word, "O")] for word in ("the", "a", "was", "very", "it", ".", "\xad")),
    [("great", "B-good"), ("film", "I-good"), ("plot", "I-good")],
    [("awful", "B-bad")],
    [("okay.it", "B-bad")],
]


def write_sentences(path, lengths, seed=0):
    rng = random.Random(seed)
    sentences = [[pair for phrase in rng.choices(PHRASES, k=k) for pair in phrase] for k in lengths]
    lines = ("".join(f"{word}\t{tag}\n" for word, tag in sentence) for sentence in sentences)
    path.write_text("\n".join(lines), "utf-8")
    return path


@pytest.fixture(autouse=True)
def quick_start(monkeypatch):
    monkeypatch.setattr("gc.collect", lambda *_: 0)


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    root = tmp_path_factory.mktemp("tokens")
    return Settings(
        model=str(tiny.save_text_model(root / "bert")),
        train=write_sentences(root / "train.conll", [3, 5, 7, 20] * 12),
        method="rdrop:p=0.05",
        eval=write_sentences(root / "dev.conll", [60, 2, 4, 25, 3], seed=1),
        max_length=12,
        max_steps=40,
        eval_every=40,
        lr=0.02,
        batch_size=16,
        label_smoothing=0.05,
        precision="fp32",
    )


@pytest.fixture(scope="module")
def corpus(settings):
    return load_corpus(settings.train, settings.eval)


@pytest.fixture(scope="module")
def trained(settings):
    out = settings.train.with_name("run")
    return out, run(settings, out)


def predictions(folder, path, **flags):
    columns = predict(PredictionRequest(folder, path, **flags), Reporter())
    return {column.name: column.cells for column in columns}


def test_every_entity_of_a_long_sentence_is_learnt_and_scored(trained, corpus):
    out, result = trained
    tags = [tag for row in corpus.splits["eval"].targets for tag in row]
    assert (result["task"], result["metric"]) == ("tokens", "f1")
    assert result["metrics"] == {"f1": 1, "precision": 1, "recall": 1}
    counts = {row["label"]: row["rows"] for row in result["per_class"]}
    assert counts == {"bad": tags.count("B-bad"), "good": tags.count("B-good")}
    answers = unpack(out / "answers.npz")["eval"]
    by_row = [sum(tag[0] == "B" for tag in row) for row in corpus.splits["eval"].targets]
    assert answers["true_entities"].sum(1).tolist() == by_row
    assert 0 < result["diagnostics"]["eval"]["log_loss"] < 0.3


@pytest.mark.parametrize("length", [3, 4, 7, 12, 32])
def test_windows_tag_each_word_once_at_its_first_piece(settings, length):
    tokenizer = hf.AutoTokenizer.from_pretrained(settings.model)
    cutter = WindowCutter(tokenizer, length)
    words = ["the", "okay.it", "\u200b", "film" + ".a" * 20, "[SEP]", "", *tiny.FILLER]
    windows = cutter.cut(cutter.pieces([words])[0])
    firsts = [window.input_ids[at] for window in windows for at in window.positions]
    expected = ["the", "okay", "[UNK]", "film", "[UNK]", "[UNK]", *tiny.FILLER]
    assert tokenizer.convert_ids_to_tokens(firsts) == expected
    assert {(len(w.input_ids), w.input_ids[0], w.input_ids[-1]) for w in windows} == {
        (length, 2, 3)
    }


def test_a_byte_level_tokenizer_gets_the_pieces_of_the_running_text():
    vocab = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "a", "b", "Ġ", "Ġa", "Ġb"]
    merges = [("Ġ", "a"), ("Ġ", "b")]
    tokenizer = hf.RobertaTokenizer(vocab={t: i for i, t in enumerate(vocab)}, merges=merges)
    cutter = WindowCutter(tokenizer, 16)
    (window,) = cutter.cut(cutter.pieces([["ab", "ba", "a"]])[0])
    assert window == (tokenizer("ab ba a")["input_ids"], [1, 3, 5])


def test_an_entity_counts_only_with_its_exact_span_and_type(corpus):
    tags = corpus.classes
    truth = ["B-good I-good O B-bad B-bad", "B-bad O O O O"]
    said = ["B-good O O B-good B-bad", "I-bad O B-bad O O"]
    labels, ids = (np.array([list(map(tags.index, r.split())) for r in x]) for x in (truth, said))
    answers = compare_entities(np.log(np.eye(5)[ids] * 5 + 1), labels, tags)
    scores = [score_answers(name, answers) for name in ("precision", "recall", "f1")]
    assert scores == pytest.approx([2 / 5, 2 / 4, 4 / 9])
    bad = {"label": "bad", "f1": 2 / 3, "precision": 2 / 3, "recall": 2 / 3, "rows": 3}
    assert type_table(answers, tags)[0] == bad

    examples = SimpleNamespace(numbers=[1, 7], inputs=[(SimpleNamespace(words="abcde"),)] * 2)
    outcomes = task_of(corpus).outcomes(corpus, examples, answers)
    assert [(o.row, o.input, o.truth, o.predicted) for o in outcomes] == [
        (1, "[a] b c d e", None, "good"),
        (1, "[a b] c d e", "good", None),
        (1, "a b c [d] e", "bad", "good"),
        (1, "a b c d [e]", "bad", "bad"),
        (7, "[a] b c d e", "bad", "bad"),
        (7, "a b [c] d e", None, "bad"),
    ]
    assert {outcome.confidence for outcome in outcomes} == {0.6}
    answers = compare_entities(np.eye(5)[[ids[0], labels[1]]], labels, tags)
    decisions = task_of(corpus).decisions(corpus, examples, answers)
    assert decisions == [(pytest.approx(np.e / (np.e + 4)), right) for right in (False, True)]


def test_raw_text_is_split_as_tagged_corpora_are():
    text = "😀 @ada's O'Neil-Smith, in the U.S. (https://a.b/c). 3.5 東京 हिन्दी"
    words = find_words(text)
    expected = "😀 @ada 's O'Neil-Smith , in the U.S. ( https://a.b/c ) . 3.5 東 京 हिन्दी"
    assert [word.text for word in words] == expected.split()
    assert all(text[word.start : word.end] == word.text for word in words)


@pytest.mark.parametrize("name", ["new.jsonl", "new.csv", "new.txt"])
def test_spans_point_into_the_text_as_the_user_wrote_it(trained, tmp_path, name):
    texts = ["  😀 it was\xa0AWFUL.", "the very", " " + "it  was a Great  film plot, " * 9]
    path = tmp_path / name
    with path.open("w", newline="", encoding="utf-8") as file:
        if name == "new.csv":
            csv.writer(file, quoting=csv.QUOTE_ALL).writerows([("id", "text"), *enumerate(texts)])
        else:
            rows = texts if name == "new.txt" else (json.dumps({"text": text}) for text in texts)
            file.write("\n".join(rows))
    found = predictions(trained[0], path, samples=2, batch_size=2)
    assert found["text"] == texts
    spans = [
        [(span["label"], span["text"], text[span["start"] : span["end"]]) for span in spans]
        for text, spans in zip(texts, found["prediction"], strict=True)
    ]
    assert spans == [[("bad", "AWFUL", "AWFUL")], [], [("good", *["Great  film plot"] * 2)] * 9]
    assert 0.5 < found["confidence"][0] <= found["prediction"][0][0]["confidence"] + 1e-6
    assert min(found["uncertainty"]) > 0


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("new.conll", "the\nokay.it\n"),
        ("new.txt", "the O\nokay.it O\n"),
        ("new.jsonl", '{"tokens": ["the", "okay.it"]}\n'),
    ],
)
def test_words_that_are_given_stay_whole(trained, tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert (
        main(["predict", *map(str, (trained[0], tmp_path / name, "--out", tmp_path / "o.csv"))])
        == 0
    )
    with (tmp_path / "o.csv").open() as file:
        (row,) = csv.DictReader(file)
    (span,) = json.loads(row["prediction"])
    assert span.pop("confidence") > 0.5
    place = {"start": 4, "end": 11, "start_word": 1, "end_word": 2}
    assert span == {"label": "bad", "text": "okay.it", **place}


def test_a_text_without_entities_gets_an_empty_list_in_a_table(trained, tmp_path):
    (tmp_path / "new.txt").write_text("the very\n")
    paths = trained[0], tmp_path / "new.txt", "--out", tmp_path / "o.csv"
    assert main(["predict", *map(str, paths)]) == 0
    with (tmp_path / "o.csv").open() as file:
        assert [json.loads(row["prediction"]) for row in csv.DictReader(file)] == [[]]


def test_the_saved_model_finds_the_same_entities_without_torchdrop(trained, corpus, tmp_path):
    folder, text = str(trained[0] / "model"), "it was a great film plot, awful-film it"
    (tmp_path / "new.txt").write_text(text)
    (ours,) = predictions(trained[0], tmp_path / "new.txt")["prediction"]
    card = {}
    exec(tiny.build_task(folder, corpus, 12).usage(folder), card)
    theirs = [(e["entity_group"], e["start"], e["end"]) for e in card["predict"](text)]
    assert theirs == [(s["label"], s["start"], s["end"]) for s in ours]
    assert theirs == [("good", 9, 24), ("bad", 26, 36)]
    plain = hf.pipeline("token-classification", folder, aggregation_strategy="first")
    assert [entity["word"] for entity in plain("a great film plot")] == ["great film plot"]


def test_a_trained_head_is_matched_to_the_tags_by_name(trained, corpus):
    folder = str(trained[0] / "model")
    before = tiny.build_task(folder, corpus, 12).model.classifier.weight
    other = replace(corpus, classes=["O", "B-good", "I-good", "B-new", "I-new"])
    with pytest.warns(UserWarning, match="2 of your 5"):
        after = tiny.build_task(folder, other, 12).model.classifier.weight
    assert torch.equal(after[:3], before[[0, 3, 4]])


def test_unlabelled_rows_have_no_label_and_share_a_batch(settings, corpus):
    model = tiny.build_task(settings.model, corpus, 12)
    rows = model.encode_unlabelled([("the film " * 9,), ("a plot",)], settings.train, []).rows
    batch = model.collate(
        [*rows, model.training_rows(model.encode(corpus.splits["train"], [])).rows[0]]
    )
    assert batch["attention_mask"].sum(1).tolist()[:-1] == [12, 12, 12, 4]
    assert (batch["labels"] != -100).any(1).tolist() == [False] * 4 + [True]


def test_a_probe_tags_each_word_and_takes_a_temperature(settings, corpus):
    setup = set_up(replace(settings, head="probe"), corpus, Reporter())
    model, train = setup.task_model, corpus.splits["train"]
    assert (setup.probe.held_out.label_ids != -100).sum(1).tolist() == list(map(len, train.targets))
    assert score_answers("f1", model.answers(setup.probe.held_out, setup.splits["train"])) > 0.9
    batch = model.collate(setup.splits["eval"].rows)
    logits = model.model.eval()(**batch).logits.detach()
    answers = compare_entities(logits.numpy(), batch["labels"].numpy(), corpus.classes)
    assert score_answers("f1", answers) > 0.9
    model.apply_temperature(2)
    torch.testing.assert_close(model.model(**batch).logits, logits / 2)


def test_unlabelled_sentences_train_and_are_found_in_the_test_file(settings, tmp_path):
    flags = {"test": settings.eval, "unlabelled": settings.eval, "eval": None, "max_steps": 2}
    result = run(replace(settings, method="consistency:p=0.1", **flags), tmp_path)
    assert (result["unlabelled"]["rows"], result["unlabelled"]["in_test"]) == (5, 5)


@pytest.mark.usefixtures("performed")
def test_compare_scores_every_sentence_once(settings, tmp_path, monkeypatch):
    monkeypatch.setattr("torchdrop.study.comparison.outputs.write_report", lambda _, out: out)
    flags = ["--model", settings.model, "--train", settings.train, "--out", tmp_path]
    flags += ["--method", "unidrop", "--seeds", 2, "--folds", 2, "--max-steps", 2, "--no-models"]
    flags += ["--max-length", 12, "--class-weight", "balanced", "--precision", "fp32"]
    assert main(["compare", *map(str, flags)]) == 0
    study = json.loads((tmp_path / "comparison.json").read_text())
    assert (study["metric"], study["rows"]) == ("f1", 48)
