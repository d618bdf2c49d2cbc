import json
from itertools import chain

import pytest
from datasets import ClassLabel, Dataset, Features, List, Value

from torchdrop.errors import TorchdropError
from torchdrop.tasks.registry import load_corpus
from torchdrop.tasks.tokens.reading import count_entities

WORDS = [("#tbt", "Ada", "Lovelace", "Bo", "in", "NA"), ("#", "007", '"', "Rome")]
TAGS = [("O", "B-PER", "I-PER", "B-PER", "O", "B-LOC"), ("O", "B-PER", "O", "B-LOC")]


def conll(line="{word}\t{tag}", between="\n", above="", tags=TAGS):
    return "".join(
        above
        + "".join(
            line.format(word=word, tag=tag, n=n) + "\n"
            for n, (word, tag) in enumerate(zip(words, marks, strict=True), 1)
        )
        + between
        for words, marks in zip(WORDS, tags, strict=True)
    )


def jsonl(words="tokens", tags="ner_tags", marks=TAGS, **more):
    rows = ({**more, words: w, tags: t} for w, t in zip(WORDS, marks, strict=True))
    return "".join(json.dumps(row) + "\n" for row in rows)


def read(tmp_path, content, name="d.conll", **flags):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_corpus(tmp_path / name, **flags)


def sentences(corpus):
    train = corpus.splits["train"]
    return [sentence.words for (sentence,) in train.inputs], train.targets


LAYOUTS = {
    "tabs": conll(),
    "spaces": conll("{word}   {tag} "),
    "windows": "\ufeff" + conll().replace("\n", "\r\n"),
    "utf-16": conll().encode("utf-16"),
    "no final newline": conll().rstrip(),
    "a tab as the break": conll(between="\t\n"),
    "several breaks": "\n" + conll(between="\n \n\n"),
    "conll-2003": "-DOCSTART- -X- -X- O\n\n" + conll("{word} NN B-NP {tag}"),
    "docstart as the break": conll(between="-DOCSTART-\tO\n"),
    "comments": conll("{word} {tag}", above="# newdoc\n# text = a b\n"),
    "universal ner": conll("{n}\t{word}\t{tag}\t-\t-", above="# sent_id = 1\n"),
    "germeval": conll("{n}\t{word}\t{tag}\tO", above="#\tsource\t[2009]\n"),
    "multiconer": conll("{word} _ _ {tag}", above="# id 12\tdomain=en\n"),
    "tag first": conll("{tag}\t{word}"),
    "header": "Word\tTag\n" + conll(),
    "all quoted": '"word"\t"tag"\n' + conll('"{word}"\t"{tag}"', '""\t""\n').replace('"""', '""""'),
    "spreadsheet": conll(between="\t\n").replace('"', '""""'),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_sentences(tmp_path, layout):
    corpus = read(tmp_path, LAYOUTS[layout])
    assert sentences(corpus) == (WORDS, TAGS)
    assert corpus.classes == ["O", "B-LOC", "I-LOC", "B-PER", "I-PER"]


@pytest.mark.parametrize(
    "scheme",
    [
        "O I-PER I-PER B-PER O I-LOC|O I-PER O I-LOC",
        "O B-PER E-PER S-PER O S-LOC|O S-PER O S-LOC",
        "O B-PER L-PER U-PER O U-LOC|O U-PER O U-LOC",
        "O I-PER E-PER I-PER O I-LOC|O I-PER O I-LOC",
        "o B_PER I_PER B_PER o B_LOC|o B_PER o B_LOC",
    ],
)
def test_every_scheme_gives_the_same_entities(tmp_path, scheme):
    tags = [row.split() for row in scheme.split("|")]
    assert sentences(read(tmp_path, conll(tags=tags)))[1] == TAGS


def test_tags_without_a_prefix_join_their_neighbours_unless_there_is_no_outside(tmp_path):
    joined = read(tmp_path, "a PER\nb PER\nc art-music\nd O\n")
    assert sentences(joined)[1] == [("B-PER", "I-PER", "B-art-music", "O")]
    apart = read(tmp_path, "a NOUN\nb NOUN\nc VERB\n")
    assert sentences(apart)[1] == [("B-NOUN", "B-NOUN", "B-VERB")]
    assert "each word counts as one entity" in apart.notes[0]


def test_a_word_between_tabs_may_hold_a_space_or_nothing(tmp_path):
    corpus = read(tmp_path, "New York\tB-LOC\n\tO\n\u200b\tO\n")
    assert sentences(corpus) == ([("New York", "", "")], [("B-LOC", "O", "O")])


def test_conllu_gives_the_words_of_a_contraction_and_not_the_contraction(tmp_path):
    text = "# text = al Po\n1-2\tal\t_\t_\n1\ta\tADP\tO\n2\til\tDET\tO\n3\tPo\tPROPN\tB-LOC\n"
    assert sentences(read(tmp_path, text, "d.conllu")) == (
        [("a", "il", "Po")],
        [("O", "O", "B-LOC")],
    )


def test_flags_choose_among_the_columns(tmp_path):
    corpus = read(tmp_path, conll("{word} x B-NP {tag}"), text=["1"], label="2")
    assert sentences(corpus)[0][1] == ("x",) * 4
    assert corpus.classes == ["O", "B-NP", "I-NP"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("eng.train", conll()),
        ("train.txt", conll("{word} {tag}")),
        ("d.jsonl", jsonl(id="7")),
        ("d.jsonl", jsonl("words", "labels")),
    ],
)
def test_tagged_words_are_recognised_where_no_other_task_reads_them(tmp_path, name, content):
    assert sentences(read(tmp_path, content, name)) == (WORDS, TAGS)


@pytest.mark.parametrize(
    ("name", "content", "task"),
    [
        ("d.tsv", conll(), "classification"),
        ("d.jsonl", jsonl(tags="labels", text="some words here"), "multilabel"),
    ],
)
def test_a_file_that_is_also_a_table_of_labels_is_read_for_entities(tmp_path, name, content, task):
    assert read(tmp_path, content, name).task == "tokens"
    assert load_corpus(tmp_path / name, as_written=True).task == task


def test_a_lone_object_is_one_sentence(tmp_path):
    assert (
        sentences(read(tmp_path, jsonl().split("\n")[0], "d.json", task="tokens"))[0] == WORDS[:1]
    )


def test_parquet_names_its_integer_tags(tmp_path):
    names = sorted(set(chain(*TAGS)))
    features = Features(
        {"tokens": List(Value("string")), "ner_tags": List(ClassLabel(names=names))}
    )
    rows = {"tokens": WORDS, "ner_tags": [list(map(names.index, tags)) for tags in TAGS]}
    Dataset.from_dict(rows, features).to_parquet(tmp_path / "d.parquet")
    assert sentences(load_corpus(tmp_path / "d.parquet")) == (WORDS, TAGS)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("d.conll", conll().replace("Rome\tB-LOC", "Rome"), "line 11: 'Rome' has 1 field"),
        ("d.conll", conll().replace("#tbt\tO", "#tbt"), "line 1: '#tbt' has 1 field"),
        ("d.txt", conll("{word} {tag}").replace("Bo", "B o"), "line 4: 'B o B-PER' has 3"),
        ("d.conll", conll().replace("in\tO", "in\t0"), "line 5: 'in 0' has a tag of another"),
        ("d.conll", "a\nb\n", "not clear which columns"),
        ("d.conll", "a O\nb O\n", "Every word of .* has the tag O"),
        ("d.conll", "a\tO\n" + conll("\t{tag}"), "Most words in column '0' .* are empty"),
        ("d.conll", "\n\n", "no rows of data"),
        ("d.jsonl", jsonl(marks=[TAGS[0], TAGS[0]]), "row 2: it has 4 words and 6 tags"),
        ("d.jsonl", jsonl(marks=[[0] * 6, [0, 1, 0, 2]]), "are numbers"),
        ("d.jsonl", jsonl(marks=[TAGS[0], ["O", None, "O", "O"]]), "row 2, word 2: '007' has no"),
        ("d.jsonl", jsonl(marks=[TAGS[0], {"O": 4}]), "row 2: column 'ner_tags' should hold a"),
    ],
)
def test_a_mistake_is_named_with_its_line(tmp_path, name, content, message):
    with pytest.raises(TorchdropError, match=message):
        read(tmp_path, content, name)


def test_splits_share_one_list_of_tags(tmp_path):
    (tmp_path / "dev.conll").write_text("a B-DAY\nb B-PER\n")
    corpus = read(tmp_path, conll(), eval=tmp_path / "dev.conll")
    assert corpus.classes[1::2] == ["B-DAY", "B-LOC", "B-PER"]
    assert "such as 'DAY'" in corpus.notes[0]
    (tmp_path / "dev.conll").write_text("a B-person\n")
    with pytest.raises(TorchdropError, match="shares no entity type"):
        read(tmp_path, conll(), eval=tmp_path / "dev.conll")


def test_wnut17_loads_whole(data_dir):
    names = ("wnut17train.conll", "emerging.dev.conll", "emerging.test.annotated")
    corpus = load_corpus(*(data_dir / "wnut17" / name for name in names))
    splits = corpus.splits.values()
    assert list(map(len, splits)) == [3394, 1009, 1287]
    assert [count_entities(split).total() for split in splits] == [1975, 836, 1079]
    assert [sum(map(len, split.targets)) for split in splits] == [62730, 15733, 23394]
    assert (len(corpus.classes), corpus.notes) == (13, [])
