"""Entities as labelling tools, pandas and spreadsheets save them all give the same sentences."""

import csv
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchdrop.errors import TorchdropError
from torchdrop.tasks.registry import find, load_corpus

TEXTS = ["Ada Lovelace left London .", "It rained , all day .", 'Bo said " hi " to Ada .']
WORDS = [text.split() for text in TEXTS]
TAGS = [["B-PER", "I-PER", "O", "B-LOC", "O"], ["O"] * 6, ["B-PER", *["O"] * 5, "B-PER", "O"]]
SPANS = [[(0, 12, "PER"), (18, 24, "LOC")], [], [(0, 2, "PER"), (18, 21, "PER")]]


def write(path, rows):
    if path.suffix in (".csv", ".tsv"):
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, rows[0], delimiter="," if path.suffix == ".csv" else "\t")
            writer.writeheader()
            for row in rows:
                writer.writerow(
                    {k: json.dumps(v) if type(v) is list else v for k, v in row.items()}
                )
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows, indent=2))
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read(path, **flags):
    corpus = load_corpus(path, **flags)
    assert corpus.task == "tokens"
    train = corpus.splits["train"]
    return [list(sentence.words) for (sentence,) in train.inputs], list(map(list, train.targets))


def studio(text, spans):
    return [{"start": a, "end": b, "text": text[a:b], "labels": [name]} for a, b, name in spans]


def prodigy(text, spans):
    tokens = [{"text": text, "start": 0, "end": len(text), "id": 0}]
    found = [{"start": a, "end": b, "token_start": 0, "label": name} for a, b, name in spans]
    return {"text": text, "tokens": tokens, "spans": found or None, "answer": "accept"}


def studio_task(text, spans):
    result = [{"type": "labels", "value": value} for value in studio(text, spans)]
    cancelled = {"result": [], "was_cancelled": True}
    return {"id": 1, "data": {"post": text}, "annotations": [{"result": result}, cancelled]}


TOOLS = {
    "doccano": lambda text, spans: {"id": 7, "text": text, "label": [*map(list, spans)]},
    "doccano with relations": lambda text, spans: {
        "text": text,
        "entities": [
            {"id": 1, "label": n, "start_offset": a, "end_offset": b} for a, b, n in spans
        ],
        "relations": [],
    },
    "label studio": lambda text, spans: {
        "annotation_id": len(text),
        "annotator": "1",
        "label": studio(text, spans) or None,
        "text": text,
    },
    "prodigy": prodigy,
}


@pytest.mark.parametrize(
    ("export", "ending"),
    [
        *((export, ending) for export in TOOLS.values() for ending in (".jsonl", ".json", ".csv")),
        (studio_task, ".json"),
        (TOOLS["doccano"], ".tsv"),
    ],
)
def test_character_spans_give_words_and_tags(tmp_path, export, ending):
    path = write(tmp_path / f"export{ending}", list(map(export, TEXTS, SPANS)))
    assert read(path) == read(path, task="tokens") == (WORDS, TAGS)


PIECES = st.sampled_from(["Ada", "naïve", "😀", "東京", "x1", "O'Neil", "(a)", "1,5"])


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.lists(
        st.tuples(PIECES, st.sampled_from([" ", "  ", "\r\n", "\xa0"]), st.booleans()),
        min_size=1,
        max_size=6,
    ),
    st.booleans(),
    st.sampled_from([".jsonl", ".csv"]),
)
def test_each_span_keeps_its_text_however_the_tool_counted(tmp_path_factory, pieces, utf16, ending):
    text, spans, wanted = " ", [], []
    for piece, space, is_entity in [*pieces, ("End", "", True)]:
        size = (lambda t: len(t.encode("utf-16-le")) // 2) if utf16 else len
        if is_entity:
            spans.append(
                {"start": size(text), "end": size(text + piece), "text": piece, "labels": ["X"]}
            )
            wanted.append(piece)
        text += piece + space
    path = write(
        tmp_path_factory.mktemp("spans") / f"a{ending}", [{"text": text, "label": spans}] * 2
    )
    (words, _), (tags, _) = read(path)
    found = "".join(
        " " * tag.startswith("B") + w for w, tag in zip(words, tags, strict=True) if tag != "O"
    )
    assert found.split() == wanted


def test_emoji_in_javascripts_offsets_are_told_by_the_edges_of_words(tmp_path):
    rows = [{"text": "😀😀 Ada left", "label": [[5, 8, "PER"]]}]
    assert read(write(tmp_path / "a.jsonl", rows)) == (
        [["😀", "😀", "Ada", "left"]],
        [["O", "O", "B-PER", "O"]],
    )


def test_a_word_is_split_where_a_span_cuts_it_and_unlabelled_rows_are_skipped(tmp_path):
    rows = [
        {"text": "Oslo-based firm", "label": [[0, 4, "LOC"]]},
        {"text": "Not seen", "label": None},
    ]
    assert read(write(tmp_path / "a.jsonl", rows)) == (
        [["Oslo", "-based", "firm"]],
        [["B-LOC", "O", "O"]],
    )


@pytest.mark.parametrize(
    ("spans", "message"),
    [
        ([[0, 99, "PER"]], "does not fit its text"),
        ([[0, 12, "PER"], [4, 12, "NAME"]], "'Ada Lovelace' .PER. overlaps 'Lovelace'"),
        ([{"start": 1, "end": 4, "text": "Bob", "labels": ["PER"]}], "says 'Bob'"),
        ([[0, 3, "PER"], "nonsense"], "should list spans"),
    ],
)
def test_spans_that_cannot_be_right_are_refused_with_their_row(tmp_path, spans, message):
    path = write(
        tmp_path / "a.jsonl", [{"text": TEXTS[0], "label": s} for s in ([[0, 3, "PER"]], spans)]
    )
    with pytest.raises(TorchdropError, match=f"row 2: .*{message}"):
        load_corpus(path)


@pytest.mark.parametrize("ending", [".csv", ".tsv"])
@pytest.mark.parametrize("spell", [repr, json.dumps, lambda items: str(np.array(items)), " ".join])
def test_lists_in_the_cells_of_a_table(tmp_path, spell, ending):
    rows = [
        {"id": i, "tokens": spell(w), "ner_tags": spell(t)}
        for i, (w, t) in enumerate(zip(WORDS, TAGS, strict=True))
    ]
    path = write(tmp_path / f"a{ending}", rows)
    assert read(path) == read(path, task="tokens") == (WORDS, TAGS)


def word_rows(sentence):
    return [
        {**sentence(i, at), "word": word, "pos": "NX"[at % 2], "tag": tag}
        for i, pairs in enumerate(zip(WORDS, TAGS, strict=True))
        for at, (word, tag) in enumerate(zip(*pairs, strict=True))
    ]


@pytest.mark.parametrize("ending", [".csv", ".tsv", ".jsonl", ".json"])
@pytest.mark.parametrize(
    "sentence",
    [
        lambda i, at: {"sentence_id": i},
        lambda i, at: {"Sentence #": "" if at else f"Sentence: {i}"},
        lambda i, at: {"doc": i // 2, "sent": i % 2},
        lambda i, at: {"n": at + 1},
        lambda i, at: {},
    ],
)
def test_a_word_in_each_row(tmp_path, sentence, ending):
    path = write(tmp_path / f"a{ending}", word_rows(sentence))
    assert read(path) == read(path, task="tokens") == (WORDS, TAGS)


def test_empty_rows_end_the_sentences_of_a_csv_file(tmp_path):
    (path := tmp_path / "a.csv").write_text(
        "Ada,PER\nleft,O\nus,O\n,\nso,O\nwe,O\n\nleft,O\nOslo,LOC\n"
    )
    tags = [["B-PER", "O", "O"], ["O", "O"], ["O", "B-LOC"]]
    assert read(path, task="tokens") == (
        [["Ada", "left", "us"], ["so", "we"], ["left", "Oslo"]],
        tags,
    )


@pytest.mark.parametrize("ending", [".conll", ".txt"])
@pytest.mark.parametrize(
    ("form", "outside"), [("{1}-{0}", "O"), ("{1}_{0}", "-"), ("{0}:{1}", "O"), ("{0}-{1}", "0")]
)
def test_other_forms_of_tag_give_the_same_entities(tmp_path, form, outside, ending):
    def spelt(tag):
        return outside if tag == "O" else form.format(*tag.split("-"))

    sentences = (zip(words, tags, strict=True) for words, tags in zip(WORDS, TAGS, strict=True))
    text = "\n".join("".join(f"{w}\t{spelt(t)}\n" for w, t in pairs) for pairs in sentences)
    (path := tmp_path / f"a{ending}").write_text(text)
    assert read(path) == (WORDS, TAGS)


def test_classes_beside_spans_and_classes_that_look_like_tags_stay_classes(tmp_path):
    rows = [
        {"text": t, "label": c, "spans": [*map(list, s)]}
        for t, s, c in zip(TEXTS, SPANS, "aba", strict=True)
    ]
    assert load_corpus(write(tmp_path / "a.jsonl", rows)).classes == ["a", "b"]
    assert read(tmp_path / "a.jsonl", label="spans") == (WORDS, TAGS)
    rows = [{"text": f"donor number {i}", "label": blood} for i, blood in enumerate("OOOAB")]
    assert load_corpus(write(tmp_path / "b.csv", rows)).classes == ["A", "B", "O"]


def test_predict_reads_the_same_layouts(tmp_path):
    lists = write(tmp_path / "a.csv", [{"tokens": repr(words)} for words in WORDS])
    for path, name in (
        (lists, "tokens"),
        (write(tmp_path / "b.csv", word_rows(lambda i, _: {"sent": i})), "word"),
    ):
        table, (position,) = find("tokens", "text").read_unlabelled(path, [name], ())
        assert list(table.columns[position].cells) == WORDS


@pytest.mark.parametrize(
    ("text", "end"),
    [
        ("Zoë left", 3),
        ("Zoe\u0308 left", 3),
        ("Zoe\u0308 left", 4),
        ("  Zoë left", 3),
        ("Zoë left", 2),
    ],
)
def test_offsets_from_before_the_text_was_saved_again_still_fit(tmp_path, text, end):
    path = write(tmp_path / "a.jsonl", [{"text": text, "label": [[0, end, "PER"]]}] * 4)
    assert read(path) == ([["Zoë", "left"]] * 4, [["B-PER", "O"]] * 4)


def test_spans_that_mostly_cut_words_are_refused_unless_read_as_written(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"text": "Londoners left", "label": [[0, 6, "LOC"]]}] * 4)
    with pytest.raises(TorchdropError, match=r"4 row.*inside a word.*--as-written"):
        load_corpus(path)
    assert read(path, task="tokens", as_written=True)[0][0] == ["London", "ers", "left"]


@pytest.mark.parametrize("spell", [repr, ",".join])
def test_a_sentence_beside_its_parts_of_speech_and_its_tags(tmp_path, spell):
    rows = [
        {
            "Sentence #": f"Sentence: {i}",
            "Sentence": text,
            "POS": repr(["NN"] * len(tags)),
            "Tag": spell(tags),
        }
        for i, (text, tags) in enumerate(zip(TEXTS, TAGS, strict=True))
    ]
    assert read(write(tmp_path / "a.csv", rows)) == (WORDS, TAGS)


def test_tags_that_are_numbers_are_refused_in_a_csv_file_too(tmp_path):
    rows = [{"tokens": repr(words), "ner_tags": repr(list(range(len(words))))} for words in WORDS]
    with pytest.raises(TorchdropError, match="are numbers"):
        load_corpus(write(tmp_path / "a.csv", rows))


def test_spans_that_were_accepted_one_by_one_are_joined(tmp_path):
    rows = [prodigy(TEXTS[0], [span]) for span in [(4, 17, "X"), *SPANS[0]]]
    rows[0]["answer"] = "reject"
    assert read(write(tmp_path / "a.jsonl", rows)) == (WORDS[:1], TAGS[:1])
