import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchdrop.data.readers import read_table
from torchdrop.errors import TorchdropError

ROWS = [
    ("The café charged me €5, twice", "fee"),
    ('She said "no"; I left', "refund"),
    ("First line\nsecond line", "card"),
    ("Where is my card?", "card"),
]


def written(rows, header=("text", "label"), **options):
    buffer = io.StringIO()
    options.setdefault("lineterminator", "\n")
    csv.writer(buffer, **options).writerows([header, *rows] if header else rows)
    return buffer.getvalue()


def read(tmp_path, content, name="data.csv"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(tmp_path / name)


def rows_of(table, names=("text", "label")):
    return list(zip(*(table.columns[table.find(name)].cells for name in names), strict=True))


CLEAN = written(ROWS)
SAVED = {
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-le"),
    "utf-32": CLEAN.encode("utf-32"),
    "utf-32 without a mark": CLEAN.encode("utf-32-le"),
    "ctrl-z": CLEAN + "\x1a",
    "windows-1252": CLEAN.encode("cp1252"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "crcrlf": CLEAN.replace("\n", "\r\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "semicolons": written(ROWS, delimiter=";"),
    "tabs": written(ROWS, delimiter="\t"),
    "bars": written(ROWS, delimiter="|"),
    "declared separator": "sep=;\n" + written(ROWS, delimiter=";"),
    "all quoted": written(ROWS, quoting=csv.QUOTE_ALL),
    "title": "Support tickets\n\n" + CLEAN,
    "padded title": "Support tickets,\n,\n" + CLEAN,
    "title with a comma": "Tickets, March\n" + CLEAN,
    "footer": CLEAN + "\nExported on Monday\n",
    "total": CLEAN + "Total,4\n",
    "empty rows": CLEAN.replace("fee\n", "fee\n\n,\n  \n"),
    "retyped header": written(ROWS, header=(" Text ", "LABEL ")),
    "spaces around quotes": CLEAN.replace('twice",fee', 'twice" , fee '),
    "backslash escapes": CLEAN.replace('""', '\\"'),
    "trailing separators": written([(*row, "") for row in ROWS], header=("text", "label", "")),
    "repeated header": written(ROWS[:2]) + "\ufeff" + written(ROWS[2:]),
    "nul padding": CLEAN.replace("card?", "card?\0\0"),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_rows(tmp_path, form):
    assert rows_of(read(tmp_path, SAVED[form])) == ROWS


@pytest.mark.parametrize(
    ("encoding", "texts"),
    [
        ("cp1251", ["Где моя новая карта", "Почему перевод не прошёл"]),
        ("cp932", ["カードがまだ届いていません", "振込が失敗したのはなぜですか"]),
        ("gb18030", ["我的银行卡还没有到", "为什么我的转账失败了"]),
        ("mac_roman", ["Ein Hund läuft über die grüne Wiese", "Zwei Männer überqueren die Straße"]),
        ("cp1250", ["Proszę o pomoc, gdzie jest moja karta", "Przelew się nie udał"]),
        ("cp1252", ["Die Gebühr ist zu hoch für mich", "Où est ma carte, s'il vous plaît"]),
    ],
)
def test_a_legacy_encoding_is_read_and_reported(tmp_path, encoding, texts):
    rows = list(zip(texts, "ab", strict=True))
    table = read(tmp_path, written(rows).encode(encoding))
    assert rows_of(table) == rows
    assert "not UTF-8" in table.notes[0]


@pytest.mark.parametrize(
    "texts",
    [
        ['"It opens and never closes', 'It closes only"', "None here"],
        ['"Stop," he said.', 'He is 6" tall', '"All of it"'],
        ['"Never closed', "Plain", "Plain again"],
    ],
)
@pytest.mark.parametrize("label_first", [False, True])
def test_bare_quotes_in_a_tsv_are_text(tmp_path, texts, label_first):
    rows = [(text, str(i)) for i, text in enumerate(texts)]
    lines = ["\t".join(row[::-1] if label_first else row) for row in [("text", "label"), *rows]]
    assert rows_of(read(tmp_path, "\n".join(lines), "data.tsv")) == rows


@pytest.mark.parametrize("text", ["two\nlines", "a\ttab", 'a "quote"', '"whole"'])
@pytest.mark.parametrize("step", [1, -1])
def test_a_properly_quoted_tsv_is_unquoted(tmp_path, text, step):
    rows = [("plain", "a"), (text, "b")]
    content = written([row[::step] for row in rows], ("text", "label")[::step], delimiter="\t")
    assert rows_of(read(tmp_path, content, "data.tsv")) == rows


cells = st.text('ab7 é,;|"\n\u2028', min_size=1, max_size=12).map(str.strip).filter(bool)


@given(
    rows=st.lists(st.tuples(cells, st.sampled_from(["NA", "007", "x"])), min_size=1, max_size=8),
    separator=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_what_a_csv_writer_writes_reads_back(tmp_path, rows, separator, quoting, encoding):
    content = written(rows, delimiter=separator, quoting=quoting, lineterminator="\r\n")
    assert rows_of(read(tmp_path, content.encode(encoding))) == rows


@given(content=st.binary(max_size=60) | st.text('a1,;\t"\r\n \\', max_size=40).map(str.encode))
def test_any_bytes_give_a_table_or_a_message_naming_the_file(tmp_path, content):
    try:
        table = read(tmp_path, content)
    except TorchdropError as error:
        assert "data.csv" in str(error)
    else:
        assert {len(column.cells) for column in table.columns} == {len(table)}


@pytest.mark.parametrize(
    ("content", "has_header"),
    [
        ("Message,Mood\nfine,1\nbad,0\n", True),
        ("Message,Mood\nfine thanks,good\nnot well,bad\n", True),
        ("0,1\nfine thanks,1\nnot well,0\n", True),
        ("fine,1\nbad,0\n", False),
        ("fine,good\nawful,bad\ngreat,good\n", False),
        ("What a lovely day it is.,good\nawful,bad\n", False),
        ("one,text\ntwo,image\nthree,text\n", False),
    ],
)
def test_a_header_is_told_from_data(tmp_path, content, has_header):
    table = read(tmp_path, content)
    assert (table.has_header, len(table)) == (has_header, content.count("\n") - has_header)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text,label\nfine,a\nwell, no,b\nok,a\n", r"data.csv, row 3: it has 3 fields where 2"),
        ('text,label\nfine,a\n"open, no,b\nok,a\n', r"data.csv, row 3: a quoted field"),
        ("text,label\ndéjà,a\n".encode() + b"caf\xe9,b\n", r"data.csv, row 3: .* not utf-8"),
        (b"PK\x03\x04\x14\x00\x06\x00\x08\x00\x00\x00!ab", r"data.csv.* binary"),
        ("text,label\n", "no rows"),
        ("", "no rows"),
    ],
)
def test_a_broken_file_names_the_row_and_the_cause(tmp_path, content, message):
    with pytest.raises(TorchdropError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize(
    ("last", "kept"), [("average,0", True), ("average,0.5", False), ("\nTotal,1", False)]
)
def test_a_last_row_with_an_ordinary_class_is_no_total(tmp_path, last, kept):
    table = read(tmp_path, f"text,label\ngood,1\nbad,0\n{last}\n")
    assert table.columns[0].cells == ["good", "bad", "average"][: 2 + kept]


@pytest.mark.parametrize("header", [("query", "intent"), ("message", "kind")])
def test_a_row_of_words_that_could_name_columns_is_data(tmp_path, header):
    rows = [("hello", "greet"), ("stars", "rating"), ("hi", "greet")]
    assert rows_of(read(tmp_path, written(rows, header)), header) == rows


def test_questions_above_answers_that_repeat_are_a_header_but_a_rare_label_is_not(tmp_path):
    header = ("What did you think of it?", "How do you feel overall?")
    rows = [("I liked it", "good"), ("Too long", "bad"), ("Lovely", "good"), ("Dull", "bad")]
    assert rows_of(read(tmp_path, written(rows, header)), header) == rows
    assert len(read(tmp_path, written(rows, ("Was that all there is?", "not sure")))) == 5


@pytest.mark.parametrize(("encoding", "notes"), [("utf-8", 0), ("cp1252", 1)])
def test_the_only_accent_is_read_at_the_end_of_a_long_file(tmp_path, encoding, notes):
    rows = [("Where is my card?", "card")] * 15_000 + [("The café took €5", "fee")]
    table = read(tmp_path, written(rows).encode(encoding))
    assert rows_of(table) == rows
    assert ["'é€'" in note for note in table.notes] == [True] * notes


@pytest.mark.parametrize("text", ["the code +AGEAYgBj- failed", "~{<:Ky2;S{#NpJ)l6HK!#~}"])
def test_ascii_that_looks_like_an_escaped_encoding_stays_as_it_is(tmp_path, text):
    table = read(tmp_path, written([(text, "a")]))
    assert (rows_of(table), table.notes) == ([(text, "a")], [])


@pytest.mark.parametrize(
    ("separator", "label"), [(",", "a|b|c"), (",", "a;b"), (";", "1,5"), ("\t", "[0, 1, 0, 1]")]
)
@pytest.mark.parametrize("layout", ["{}", "Tickets\n\n{}\nExported on Monday\n"])
def test_a_separator_inside_every_label_splits_no_column(tmp_path, separator, label, layout):
    rows = [(f"ticket number {i}", label) for i in range(12)]
    assert rows_of(read(tmp_path, layout.format(written(rows, delimiter=separator)))) == rows


@pytest.mark.parametrize(
    ("field", "text"), [('"Stop," he said', '"Stop," he said'), ('"a ""b"""', 'a "b"')]
)
def test_the_first_quote_may_come_late_in_a_tsv(tmp_path, field, text):
    table = read(tmp_path, "text\tlabel\n" + "plain\ta\n" * 400 + f"{field}\tb\n", "data.tsv")
    assert rows_of(table)[399:] == [("plain", "a"), (text, "b")]
