import csv
from collections import Counter
from dataclasses import replace

import pytest

from tests.tasks import tiny
from tests.training.test_run import Steps, assert_same_run, interrupt
from torchdrop.errors import TorchdropError
from torchdrop.tasks.model import EncodedSplit
from torchdrop.training.batches import RowsWithUnlabelled
from torchdrop.training.inputs import divide, read
from torchdrop.training.reporter import Reporter
from torchdrop.training.run import run
from torchdrop.training.session import train_in_memory
from torchdrop.training.setup import set_up


@pytest.fixture
def settings(setups, tmp_path):
    tiny.write_reviews(tmp_path / "pool.csv", 70, seed=5)
    return replace(setups["bert"], method="consistency:p=0.2", unlabelled=tmp_path / "pool.csv")


def partners(epoch, seed=0, labelled=(3, 9, 1, 5), pool=12):
    """Each row is its own length."""
    splits = [EncodedSplit(list(rows), list(rows)) for rows in (labelled, range(pool))]
    rows = RowsWithUnlabelled(*splits, seed)
    rows.set_epoch(epoch)
    return [rows[i] for i in range(len(rows))]


@pytest.mark.parametrize("pool", [3, 12])
def test_every_unlabelled_row_is_used_as_often_as_any_other(pool):
    used = Counter(
        row for epoch in range(3) for _, *two in partners(epoch, pool=pool) for row in two
    )
    assert used == dict.fromkeys(range(pool), 24 // pool)


def test_short_rows_go_with_short_rows_in_an_order_that_the_seed_fixes():
    by_length = [row for _, *two in sorted(partners(1)) for row in two]
    assert by_length == sorted(by_length)
    assert partners(1) == partners(1) != partners(1, seed=1)


def test_an_update_has_the_same_rows_however_it_is_accumulated(settings, tmp_path):
    def updates(batch_size, accumulate):
        given = replace(settings, batch_size=batch_size, accumulate=accumulate, max_steps=4)
        setup, batches = set_up(given, divide(read(given), given), Reporter()), []
        collate = setup.task_model.collate

        def record(rows):
            batches.append([(row["labels"], row["input_ids"]) for row in rows])
            return collate(rows)

        setup.task_model.collate = record
        train_in_memory(setup, Reporter())
        starts = range(0, 4 * accumulate, accumulate)
        return [sorted(row for b in batches[i : i + accumulate] for row in b) for i in starts]

    whole = updates(16, 1)
    assert [sum(label == -100 for label, _ in rows) for rows in whole] == [32] * 4
    assert [len(rows) for rows in whole] == [48] * 4
    assert updates(8, 2) == whole


def test_a_run_with_every_new_part_resumes_exactly(settings, tmp_path, monkeypatch):
    monkeypatch.setattr("torchdrop.training.timetable._SAVE_EVERY", 4)
    method, steps = "consistency:p=0.2,align=true", Steps()
    settings = replace(settings, method=method, head="probe", strength="0.5", max_steps=6)
    unbroken = run(settings, tmp_path / "unbroken")
    interrupt(settings, tmp_path / "broken", 5)

    moved = settings.unlabelled.rename(tmp_path / "moved.csv")
    tiny.write_reviews(settings.unlabelled, 70, seed=6)
    with pytest.raises(TorchdropError, match=r"differs in its data\."):
        run(settings, tmp_path / "broken")
    resumed = run(replace(settings, unlabelled=moved), tmp_path / "broken", reporter=steps)
    assert steps.seen[0] == 4
    assert_same_run(tmp_path / "broken", tmp_path / "unbroken")
    assert resumed["frozen_metrics"] == unbroken["frozen_metrics"] is not None
    assert resumed["strength"] == 0.5


def test_unlabelled_images_are_augmented_and_counted_by_content(setups, tmp_path):
    given = setups["resnet"]
    given = replace(
        given, method="droppath+consistency", unlabelled=given.train / "red", max_steps=2
    )
    result = run(given, tmp_path, save_model=False)
    assert result["unlabelled"] == {"rows": 20, "in_eval": 4, "in_test": 0}


def test_unlabelled_rows_that_are_test_rows_are_counted(settings, tmp_path):
    rows = tiny.write_reviews(tmp_path / "test.csv", 6, seed=9)
    lines = [rows[0][0], "a new film", "", rows[4][0]]
    (tmp_path / "pool.txt").write_text("\n".join(lines) + "\n")
    settings = replace(settings, test=tmp_path / "test.csv", unlabelled=tmp_path / "pool.txt")
    corpus = divide(read(settings), settings)
    assert corpus.unlabelled_in("test") == [1, 4]
    assert any(note.startswith("2 of the 3 unlabelled rows are test rows") for note in corpus.notes)


@pytest.mark.parametrize(
    "rows",
    [
        [("id", "comment"), *((i, f"this is comment {i}") for i in range(12))],
        [("id", "amount"), *((i, i / 2) for i in range(12))],
        [("id",), *((i,) for i in range(12))],
    ],
)
def test_an_unlabelled_file_without_the_text_column_is_refused(settings, rows):
    with settings.unlabelled.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    with pytest.raises(TorchdropError, match=r"--unlabelled needs inputs like .* column 'text'"):
        read(settings)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"method": "unidrop"}, "would not use the rows"),
        ({"unlabelled": None}, "--unlabelled PATH"),
    ],
)
def test_the_method_and_the_file_need_each_other(settings, tmp_path, change, message):
    with pytest.raises(TorchdropError, match=message):
        run(replace(settings, **change), tmp_path / "run")
