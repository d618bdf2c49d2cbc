"""Writes the files of each set: its training sample, its scored rows and its unlabelled rows.

Development rows come from a set's training file, and are in no sample.
"""

from __future__ import annotations

import csv
import random
import re
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

DEV_ROWS = 1500
UNLABELLED_ROWS = 3000
_AG_NEWS_TEST_ROWS = 2000

Row = tuple[str, ...]
Splits = tuple[list[Row], list[Row]]
"""The rows of a set's training file, and its test rows."""


@dataclass(frozen=True)
class Files:
    train: Path
    scored: Path
    unlabelled: Path | None = None


@dataclass(frozen=True)
class Set:
    write: Callable[[Path, Path, bool, int], Files]
    """Takes the data folder, a folder to write in, whether to score test rows, and the draw."""
    metric: str = "accuracy"
    flags: tuple[str, ...] = ()
    is_drawn: bool = False
    """Whether its training rows are a random draw, and not a published split."""


def read_csv(path: Path) -> list[Row]:
    """Return the rows below the header."""
    with path.open(encoding="utf-8", newline="") as file:
        return [tuple(row) for row in csv.reader(file)][1:]


def write_csv(path: Path, rows: Iterable[Row], header: Row = ("text", "label")) -> Path:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def _lines(path: Path) -> list[str]:
    return path.read_text("utf-8-sig").removesuffix("\n").split("\n")


def _shuffled(rows: Sequence, seed: int = 0) -> list:
    return random.Random(seed).sample(rows, len(rows))


def _spare_rows(whole: list[Row], used: list[Row], seed: int = 0) -> list[Row]:
    """Return one row for each text that is not used, in a random order."""
    taken = {text for text, _ in used}
    return _shuffled(list({row[0]: row for row in whole if row[0] not in taken}.values()), seed)


def _fixed_split(name: str, data: Path, out: Path, test: bool, seed: int) -> Files:
    """The published sample of five rows a class. Later draws are our own, for tuning."""
    if seed:
        return _drawn_split(partial(_read_tables, name), 5, data, out, test, seed)
    parts = ("train_5", "train_10", "train", "test")
    sample, larger, whole, test_rows = (read_csv(data / name / f"{part}.csv") for part in parts)
    spare = _spare_rows(whole, sample + larger + test_rows)
    unlabelled = [(text,) for text, _ in spare[DEV_ROWS:][:UNLABELLED_ROWS]]
    return Files(
        write_csv(out / "train.csv", sample),
        write_csv(out / "scored.csv", test_rows if test else spare[:DEV_ROWS]),
        write_csv(out / "unlabelled.csv", unlabelled, ("text",)),
    )


def draw(
    whole: list[Row], test_rows: list[Row], shots: int, seed: int = 0
) -> tuple[list[Row], list[Row]]:
    """One seeded draw of ``shots`` rows a class, and the rest. No text is in the test file."""
    sample, spare, counts = [], [], Counter()
    for row in _spare_rows(whole, test_rows, seed):
        counts[row[1]] += 1
        (sample if counts[row[1]] <= shots else spare).append(row)
    return sample, spare


def _drawn_split(
    read: Callable[[Path], Splits], shots: int, data: Path, out: Path, test: bool, seed: int
) -> Files:
    whole, test_rows = read(data)
    sample, spare = draw(whole, test_rows, shots, seed)
    return Files(
        write_csv(out / "train.csv", sample),
        write_csv(out / "scored.csv", test_rows if test else spare[:DEV_ROWS]),
    )


def _whole_split(name: str, data: Path, out: Path, test: bool, seed: int) -> Files:
    whole, test_rows = _read_tables(name, data)
    train, scored = (whole, test_rows) if test else _hold_out(whole, seed, parts=2)
    return Files(write_csv(out / "train.csv", train), write_csv(out / "scored.csv", scored))


def _read_tables(name: str, data: Path) -> Splits:
    return read_csv(data / name / "train.csv"), read_csv(data / name / "test.csv")


def read_trec(data: Path) -> Splits:
    """Return the training and the test questions, with their coarse labels."""
    whole, test_rows = (
        [(line.partition(" ")[2], line.partition(":")[0]) for line in _lines(data / "trec" / name)]
        for name in ("train_5500.label", "TREC_10.label")
    )
    return whole, test_rows


def _read_ag_news(data: Path) -> Splits:
    """Only the published test file is at hand, so a fixed part of it serves as our test rows."""
    names = dict(zip("1234", ("World", "Sports", "Business", "Sci/Tech"), strict=True))
    lines = csv.reader(_lines(data / "ag_news" / "test.csv"))
    rows = _shuffled([(f"{title} {text}", names[label]) for label, title, text in lines])
    return rows[_AG_NEWS_TEST_ROWS:], rows[:_AG_NEWS_TEST_ROWS]


def _read_sst2(data: Path) -> Splits:
    whole, test_rows = (
        [tuple(line.split("\t")) for line in _lines(data / "glue" / "sst2" / name)[1:]]
        for name in ("train.tsv", "dev.tsv")
    )
    return whole, test_rows


def with_near_copies(rows: list[Row], seed: int) -> list[Row]:
    """Add near copies of some rows, as an inbox holds them, until they are a third of all."""
    rng = random.Random(seed)

    def with_typo(text: str) -> str:
        at = rng.randrange(len(text))
        return text[:at] + text[at + 1 :]

    changes = (
        str.upper,
        with_typo,
        "Re: {}".format,
        "Hi, {}".format,
        "{} thanks".format,
        "{}!".format,
    )
    copies = [
        (rng.choice(changes)(text), label) for text, label in rng.choices(rows, k=len(rows) // 2)
    ]
    return _shuffled(rows + copies, seed)


def _hold_out(rows: Sequence, seed: int, parts: int = 5) -> tuple[list, list]:
    """Split a set that is otherwise trained on whole into training and development rows."""
    mixed, held = _shuffled(rows, seed), min(len(rows) // parts, DEV_ROWS)
    return mixed[held:], mixed[:held]


def _images(data: Path, out: Path, test: bool, seed: int) -> Files:
    source = data / "tiny_imagenet10"
    if test:
        return Files(source / "train", source / "val")
    files = Files(out / "train", out / "scored")
    parts = _hold_out(sorted(source.glob("train/*/*")), seed)
    for folder, images in zip((files.train, files.scored), parts, strict=True):
        for image in images:
            (folder / image.parent.name).mkdir(parents=True, exist_ok=True)
            shutil.copyfile(image, folder / image.parent.name / image.name)
    return files


def _wnut(data: Path, out: Path, test: bool, seed: int) -> Files:
    train = data / "wnut17" / "wnut17train.conll"
    if test:
        return Files(train, train.with_name("emerging.dev.conll"))
    files = Files(out / "train.conll", out / "scored.conll")
    parts = _hold_out(re.split(r"\n\s*\n", train.read_text("utf-8").strip()), seed)
    for path, sentences in zip((files.train, files.scored), parts, strict=True):
        path.write_text("\n\n".join(sentences) + "\n", "utf-8")
    return files


def _stsb(data: Path, out: Path, test: bool, seed: int) -> Files:
    whole, test_rows = (
        [tuple(line.split("\t")[-3:]) for line in _lines(data / "glue" / "stsb" / name)[1:]]
        for name in ("train.tsv", "dev.tsv")
    )
    train, scored = (whole, test_rows) if test else _hold_out(whole, seed)
    header = ("sentence1", "sentence2", "score")
    return Files(
        write_csv(out / "train.csv", train, header), write_csv(out / "scored.csv", scored, header)
    )


def _multi30k(data: Path, out: Path, test: bool, seed: int) -> Files:
    def pairs(name: str) -> list[Row]:
        sides = (_lines(data / "multi30k" / f"{name}.{language}") for language in ("de", "en"))
        return list(zip(*sides, strict=True))

    test_rows = pairs("test_2016_flickr")
    spare = _spare_rows(pairs("train"), test_rows, seed)
    return Files(
        write_csv(out / "train.csv", spare[:1000], ("de", "en")),
        write_csv(out / "scored.csv", test_rows if test else spare[1000:2000], ("de", "en")),
    )


def _drawn(read: Callable[[Path], Splits], shots: int) -> Set:
    return Set(partial(_drawn_split, read, shots), flags=_CLASSES, is_drawn=True)


_CLASSES = ("--task", "classification")
SETS = {
    "banking77-5": Set(partial(_fixed_split, "banking77_fewshot")),
    "hwu64-5": Set(partial(_fixed_split, "hwu64")),
    "trec-32": _drawn(read_trec, 32),
    "sst5-40": _drawn(partial(_read_tables, "sst5"), 40),
    "ag_news-16": _drawn(_read_ag_news, 16),
    "cr-32": _drawn(partial(_read_tables, "cr"), 32),
    "subj-16": _drawn(partial(_read_tables, "subj"), 16),
    "sst2-100": _drawn(_read_sst2, 100),
    "hint3": Set(partial(_whole_split, "hint3_curekart")),
    "nlupp": Set(
        partial(_whole_split, "nlupp_banking_multilabel"), "f1_micro", ("--task", "multilabel")
    ),
    "sib200_de": Set(partial(_whole_split, "sib200_de")),
    "tiny_imagenet10": Set(_images),
    "wnut17": Set(_wnut, "f1", ("--task", "tokens")),
    "stsb": Set(
        _stsb, "pearson", ("--text", "sentence1", "--text", "sentence2", "--label", "score")
    ),
    "multi30k": Set(_multi30k, "bleu", ("--source", "de", "--target", "en")),
}
