import csv
import shutil
from pathlib import Path

import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st

from tests.tasks import tiny
from tests.tasks.test_probe import root  # noqa: F401
from torchdrop.errors import TorchdropError
from torchdrop.settings import TrainingSettings
from torchdrop.tasks.common.defaults import probe_defaults
from torchdrop.tasks.common.tokenization import TokenCounts
from torchdrop.tasks.registry import load_corpus, task_of
from torchdrop.tasks.text.batches import TextBatches
from torchdrop.training.reporter import Reporter
from torchdrop.training.setup import set_up

WORDS = [*tiny.SPECIAL, *tiny.FILLER]
texts = st.lists(st.sampled_from(tiny.FILLER), min_size=1, max_size=20).map(" ".join)


@pytest.fixture
def models(root):  # noqa: F811
    return root


def batches(length, joined=False, **options):
    vocab = {word: i for i, word in enumerate(WORDS)}
    tokenizer = hf.BertTokenizer(vocab=vocab, model_max_length=length, **options)
    return TextBatches(tokenizer, hf.BertConfig(), joined)


def collated(made, rows):
    return made.collate(list(made.encode(rows, TokenCounts(made.tokenizer))))


def write_columns(path, header):
    """Only the second column tells the label."""
    reviews = tiny.write_reviews(path, 48)
    rows = [
        (" ".join(tiny.FILLER[i % 4 :][:4]), text, *["and it"] * (len(header) - 3), label)
        for i, (text, label) in enumerate(reviews)
    ]
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return load_corpus(path, text=header[:-1])


@given(
    st.lists(st.tuples(texts, texts), min_size=1, max_size=4),
    st.integers(5, 30),
    st.sampled_from(["left", "right"]),
    st.sampled_from([1, 2]),
)
def test_texts_and_pairs_are_cut_and_padded_as_the_tokenizer_does(rows, length, side, columns):
    made = batches(length, truncation_side=side, padding_side=side)
    rows = [row[:columns] for row in rows]
    given = map(list, zip(*rows, strict=True))
    expected = made.tokenizer(*given, truncation=True, padding=True, return_tensors="pt")
    torch.testing.assert_close(collated(made, rows), dict(expected))


@given(st.tuples(*[st.integers(0, 20)] * 3).filter(any), st.integers(5, 40))
def test_each_column_of_a_document_keeps_its_share_of_the_tokens(sizes, length):
    words = tiny.FILLER[:3]
    row = tuple(" ".join([word] * size) for word, size in zip(words, sizes, strict=True))
    ids = collated(batches(length, joined=True), [row])["input_ids"][0].tolist()
    assert len(ids) == min(length, sum(sizes) + 2)
    assert ids[1:-1] == sorted(ids[1:-1])
    for word, size in zip(words, sizes, strict=True):
        assert ids.count(WORDS.index(word)) >= min(size, (length - 2) // 3)


@pytest.mark.parametrize(
    ("model", "head", "columns", "reading"),
    [
        ("bert", "random", 1, None),
        ("bert", "random", 3, None),
        ("bert", "random", 2, "pair"),
        ("embedder", "probe", 2, "pair"),
        ("embedder", "probe", 2, "document"),
        ("embedder", "probe", 2, "cross-encoder"),
    ],
)
def test_prefix_and_reading_are_saved_for_predict_the_card_and_later_runs(
    models, tmp_path, model, head, columns, reading
):
    corpus = load_corpus(models / "reviews.csv")
    if columns > 1:
        corpus = write_columns(tmp_path / "rows.csv", [*"abc"[:columns], "label"])
    task_model = tiny.build_task(
        str(models / model), corpus, 10, head=head, prefix="very ", read_as=reading
    )
    train, saved = corpus.splits["train"], tmp_path / "saved"
    batch = task_model.model_inputs(list(task_model.encode(train, []).rows))
    assert (batch["input_ids"][..., 1] == WORDS.index("very")).all()
    assert batch["input_ids"].ndim == 2 + ((model, reading) == ("embedder", "pair"))
    assert ("token_type_ids" in batch and bool(batch["token_type_ids"].any())) == (
        (model, reading) in (("bert", "pair"), ("embedder", "cross-encoder"))
    )
    task_model.save(saved)

    predictor = task_of(corpus).load_predictor(str(saved), {}, False)
    torch.testing.assert_close(predictor.collate(train.inputs), batch)
    assert "to 10 tokens" in predictor.notes()[0]
    later = tiny.build_task(str(saved), corpus, None, long_texts="cut")
    assert later.resolved_settings() == task_model.resolved_settings() | {"long_texts": "cut"}
    card, seen = {}, []
    exec(task_model.usage(str(saved)).replace("remote_code=True", "remote_code=False"), card)
    card["model"].register_forward_hook(lambda *call: seen.append(call[-1].logits))
    card["predict"]([row if columns > 1 else row[0] for row in train.inputs])
    torch.testing.assert_close(seen[0], task_model.model.eval()(**batch).logits)


def test_held_out_rows_decide_how_a_probe_reads_two_columns(models, tmp_path):
    settings = TrainingSettings(model=str(models / "embedder"), method="none", head="probe")
    for corpus, best in (
        (write_columns(tmp_path / "mail.csv", ["subject", "body", "label"]), "document"),
        (load_corpus(models / "pairs.csv"), "pair"),
    ):
        assert set_up(settings, corpus, Reporter()).settings.read_as == best


def test_another_reading_shares_the_encoder_and_leaves_the_first_as_it_was(models):
    corpus = load_corpus(models / "pairs.csv")
    first = tiny.build_task(str(models / "embedder"), corpus, None, head="probe")
    weights = {name: value.clone() for name, value in first.model.state_dict().items()}
    other = first.read_as("document")
    assert (first.readings, other.readings) == (("pair", "document"), ("document", "pair"))
    assert other.model.backbone is first.model.backbone
    assert (first.model.config.pairs_apart, other.model.config.pairs_apart) == (True, False)
    torch.testing.assert_close(first.model.state_dict(), weights)
    for flags in ({"head": "probe", "read_as": "pair"}, {"head": "random"}):
        assert tiny.build_task(str(models / "embedder"), corpus, None, **flags).readings == ()


def test_a_pair_needs_two_columns(models):
    corpus = load_corpus(models / "reviews.csv")
    with pytest.raises(TorchdropError, match="needs two text columns, and there are 1"):
        tiny.build_task(str(models / "bert"), corpus, None, read_as="cross-encoder")


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("subject,body,label", ["subject", "body"]),
        ("title,text,team", ["title", "text"]),
        ("subject,body,steps,label", ["subject", "body"]),
        ("one,two,three,label", ["one", "two", "three"]),
    ],
)
def test_a_heading_is_read_with_its_body(tmp_path, header, expected):
    heading = "Help number {}" if header.startswith("one") else "Help{}x"
    more = ",and then it broke {}" * (header.count(",") - 2)
    row = f"{heading},it went wrong on day {{}}{more},{{side}}"
    rows = [row.format(i, i, i, side="ab"[i % 2]) for i in range(20)]
    (tmp_path / "rows.csv").write_text("\n".join([header, *rows]))
    assert load_corpus(tmp_path / "rows.csv").input_columns == expected


def test_a_subject_that_repeats_can_be_the_label(tmp_path):
    rows = [f"{['art', 'law'][i % 2]},a question about page {i}" for i in range(20)]
    (tmp_path / "rows.csv").write_text("\n".join(["subject,text", *rows]))
    assert load_corpus(tmp_path / "rows.csv").label_column == "subject"


@pytest.mark.parametrize(
    ("family", "head"),
    [("bert", "probe"), ("bert", "random"), ("gpt2", "random"), ("xlnet", "random")],
)
def test_an_answer_depends_on_its_row_alone_whatever_the_padding_side(
    models, tmp_path, family, head
):
    folder = tiny.save_text_model(tmp_path / "base", family)
    if family == "xlnet":
        sizes = {"d_model": 16, "n_layer": 1, "n_head": 2, "d_inner": 16, "initializer_range": 0.5}
        hf.XLNetModel(hf.XLNetConfig(vocab_size=16, **sizes)).save_pretrained(folder)
    side = "right" if family == "xlnet" else "left"
    hf.AutoTokenizer.from_pretrained(folder, padding_side=side).save_pretrained(folder)
    corpus = load_corpus(models / "reviews.csv")
    task_model, train = (
        tiny.build_task(str(folder), corpus, None, head=head),
        corpus.splits["train"],
    )
    rows, model = list(task_model.encode(train.select(range(6)), []).rows), task_model.model.eval()
    alone = torch.cat([model(**task_model.model_inputs([row])).logits for row in rows])
    torch.testing.assert_close(model(**task_model.model_inputs(rows)).logits, alone)
    task_model.save(saved := tmp_path / "saved")
    assert hf.AutoTokenizer.from_pretrained(saved).padding_side != side
    shutil.copy(Path(folder, "tokenizer_config.json"), saved)  # as an earlier release saved it
    predictor = task_of(corpus).load_predictor(str(saved), {}, False)
    torch.testing.assert_close(model(**predictor.collate(train.inputs[:6])).logits, alone)


def test_a_deep_narrow_encoder_gets_a_lower_rate():
    shapes = [(384, 6), (384, 12), (768, 12), (512,)]
    assert [probe_defaults(*shape).lr for shape in shapes] == [1e-4, 4e-5, 3e-5, 1e-4]


def test_an_accent_is_one_token_however_it_was_typed():
    vocab = {word: i for i, word in enumerate([*tiny.SPECIAL, "caf\xe9"])}
    tokenizer = hf.BertTokenizer(vocab=vocab, do_lower_case=False)
    rows = TextBatches(tokenizer, None, False).encode([("cafe\u0301",)], TokenCounts(tokenizer))
    assert list(rows[0]["input_ids"][0]) == [2, 5, 3]
