import gzip

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchdrop.errors import TorchdropError
from torchdrop.tasks.registry import load_corpus


def pairs(path):
    corpus = load_corpus(path, languages=("de", "en"))
    train = corpus.splits["train"]
    return [(s, t) for (s,), t in zip(train.inputs, train.targets, strict=True)], corpus.notes


def write(folder, de, en, stem="train", end=""):
    (folder / f"{stem}.de{end}").write_bytes(de if isinstance(de, bytes) else de.encode())
    (folder / f"{stem}.en{end}").write_bytes(en if isinstance(en, bytes) else en.encode())
    return folder / stem


@pytest.mark.parametrize("stray", ["\r", "\u2028", "\u2029", "\x85", "\x0b", "\x0c"])
def test_lines_pair_by_line_feeds_alone(tmp_path, stray):
    stem = write(tmp_path, f"a{stray}b{stray}c{stray}d\ne\n", "one\ntwo\n")
    assert pairs(stem)[0] == [("a b c d", "one"), ("e", "two")]


def test_an_empty_line_drops_its_pair_and_shifts_nothing(tmp_path):
    found, notes = pairs(write(tmp_path, "eins\n\ndrei\n\n\n", "one\ntwo\nthree"))
    assert found == [("eins", "one"), ("drei", "three")]
    assert "skipped 1 row(s)" in notes[0]


def test_unequal_counts_are_an_error_that_gives_both(tmp_path):
    with pytest.raises(TorchdropError, match=r"train.de has 3 lines and .*train.en has 2\."):
        pairs(write(tmp_path, "a\nb\nc\n", "a\nb\n"))


@pytest.mark.parametrize("name", ["train", "train.de.gz", "train.en.gz"])
def test_the_stem_or_either_file_names_the_pair(tmp_path, name):
    write(tmp_path, gzip.compress("Tür\n".encode()), gzip.compress(b"door\n"), end=".gz")
    assert pairs(tmp_path / name)[0] == [("Tür", "door")]


def test_a_missing_side_is_named(tmp_path):
    (tmp_path / "train.de").write_text("eins\n")
    with pytest.raises(TorchdropError, match=r"train\.en does not exist"):
        pairs(tmp_path / "train")
    with pytest.raises(TorchdropError, match=r"Did you mean 'train\.de'"):
        pairs(tmp_path / "trian")


def test_parallel_text_without_its_languages_asks_for_them(tmp_path):
    with pytest.raises(TorchdropError, match="pass --source and --target"):
        load_corpus(write(tmp_path, "a\n", "b\n"))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", 'id,EN,DE\n1,"yes, sir","ja, Herr"\n'),
        ("t.jsonl", '{"translation": {"de": "ja, Herr", "en": "yes, sir"}}\n'),
    ],
)
def test_two_columns_of_a_table_are_a_pair(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert pairs(tmp_path / name)[0] == [("ja, Herr", "yes, sir")]


def test_iwslts_own_tags_and_xml_leave_only_sentences(tmp_path):
    talk = "<url>u</url>\n<talkid>7</talkid>\n<title>{}</title>\n{}\n".format
    stem = write(tmp_path, talk("Titel", "Satz"), talk("Title", "Sentence"), "train.tags.de-en")
    assert pairs(stem)[0] == [("Titel", "Title"), ("Satz", "Sentence")]
    xml = '<doc>\n<url>u</url>\n<seg id="1"> {} </seg>\n</doc>\n'.format
    stem = write(tmp_path, xml("du &amp; ich"), xml("you &amp; me"), "dev2010", ".xml")
    assert pairs(stem)[0] == [("du & ich", "you & me")]


def test_a_fifth_of_the_pairs_is_held_out(tmp_path):
    lines = "".join(f"line {i}\n" for i in range(50))
    corpus = load_corpus(write(tmp_path, lines, lines), languages=("de", "en")).divide(7, 0)
    assert [len(corpus.splits[name]) for name in ("train", "eval")] == [7, 10]


sentences = st.text("aß語\",;\t\r\u2028 '", max_size=8).map(lambda text: f"x{text}x")


@given(
    rows=st.lists(st.tuples(sentences, sentences), min_size=1, max_size=6),
    ends=st.tuples(*[st.sampled_from(["\n", "\r\n"])] * 2),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_each_line_stays_with_its_translation(tmp_path, rows, ends, encoding):
    sides = ["".join(row[side] + ends[side] for row in rows).encode(encoding) for side in (0, 1)]
    spaced = str.maketrans("\r\u2028", "  ")
    expected = [tuple(text.translate(spaced) for text in row) for row in rows]
    assert pairs(write(tmp_path, *sides))[0] == expected
