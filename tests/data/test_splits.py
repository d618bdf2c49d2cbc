"""What one split leaves open about its labels, the others settle."""

import pytest

from torchdrop.errors import TorchdropError
from torchdrop.tasks.registry import load_corpus


def targets(tmp_path, *splits, **options):
    paths = [tmp_path / f"{i}.tsv" for i in range(len(splits))]
    for path, labels in zip(paths, splits, strict=True):
        path.write_text("text\tlabel\n" + "".join(f"a row\t{label}\n" for label in labels))
    return [s.targets for s in load_corpus(paths[0], paths[1:], **options).splits.values()]


@pytest.mark.parametrize(
    ("train", "held", "values"),
    [
        (["3,5", "2.500,5"], ["1.200", "950"], [1200, 950]),
        (["3,5", "2.500,5"], ["1,200", "950"], [1.2, 950]),
        (["3.5", "2,500.5"], ["1,200", "950"], [1200, 950]),
        (["3,5", "2.500,5"], ["1.25", "950"], [1.25, 950]),
        (["0.5%", "12 %"], ["1.5%", "0"], [1.5, 0]),
    ],
)
def test_numbers_are_read_alike_in_every_split(tmp_path, train, held, values):
    assert targets(tmp_path, train, held)[1] == values


def test_a_json_number_keeps_its_decimal_point(tmp_path):
    (tmp_path / "a.csv").write_text("text;label\na;3,5\nb;4,5\n")
    (tmp_path / "b.jsonl").write_text('{"text": "c", "label": 1.125}')
    assert load_corpus(tmp_path / "a.csv", tmp_path / "b.jsonl").splits["eval"].targets == [1.125]


@pytest.mark.parametrize(
    ("splits", "message"),
    [
        ([["3,5"], ["3.5"], ["1.200"]], "2.tsv, row 2: '1.200' could mean 1200 or 1.2"),
        ([["0.5%"], ["0.3"]], "1.tsv, row 2: '0.3' has no percent sign"),
    ],
)
def test_splits_that_leave_a_number_open_are_refused(tmp_path, splits, message):
    with pytest.raises(TorchdropError, match=message):
        targets(tmp_path, *splits)


@pytest.mark.parametrize(
    ("train", "held", "names"),
    [
        (["[0,2]", "[1]"], "[0,1]", ("0", "1")),
        (["[1,1]", "[1,0]"], "[0,1]", ("1",)),
        (["Food, drink|Travel", "Travel"], "Food, drink", ("Food, drink",)),
        (["cat|dog", "dog"], "cat, dog", ("cat", "dog")),
    ],
)
def test_several_labels_are_read_alike_in_every_split(tmp_path, train, held, names):
    assert targets(tmp_path, train, [held], task="multilabel")[1] == [names]
