import pytest

from torchdrop.errors import TorchdropError
from torchdrop.tasks.registry import load_corpus

TAGS = [("cat", "dog"), ("dog",)]


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("d.jsonl", '{"text":"a","tags":["dog","cat"]}\n{"text":"b","tags":["dog"]}', {}),
        ("d.csv", "text,label\na,dog|cat\nb,dog\n", {"task": "multilabel"}),
        ("d.csv", 'text,label\na,"cat, dog"\nb,dog\n', {"task": "multilabel"}),
        ("d.csv", "text,label\na,\"['cat', 'dog']\"\nb,['dog']\n", {"task": "multilabel"}),
        ("d.csv", "cat,text,dog\n1,a,TRUE\n0,b,1.0\n", {"label": ["cat", "dog"]}),
    ],
)
def test_every_spelling_of_several_labels_gives_the_same_targets(tmp_path, name, content, options):
    (tmp_path / name).write_text(content)
    corpus = load_corpus(tmp_path / name, tmp_path / name, **options)
    assert (corpus.task, corpus.classes) == ("multilabel", ["cat", "dog"])
    assert corpus.splits["train"].inputs == [("a",), ("b",)]
    assert corpus.splits["train"].targets == corpus.splits["eval"].targets == TAGS


def test_vectors_of_0_and_1_name_their_classes_by_position(tmp_path):
    (tmp_path / "d.jsonl").write_text('{"text":"a","label":[0,1,1]}\n{"text":"b","label":[0,0,0]}')
    assert load_corpus(tmp_path / "d.jsonl").splits["train"].targets == [("1", "2"), ()]


def test_a_flag_that_is_neither_0_nor_1_is_named(tmp_path):
    (tmp_path / "d.csv").write_text("text,cat,dog\na,1,0\nb,0,-1\n")
    with pytest.raises(TorchdropError, match="row 3: column 'dog' holds '-1'"):
        load_corpus(tmp_path / "d.csv", label=["cat", "dog"])
