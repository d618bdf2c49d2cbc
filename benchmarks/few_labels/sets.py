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

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
DEV_ROWS = 1500
UNLABELLED_ROWS = 3000

Row = tuple[str, ...]


@dataclass(frozen=True)
class Files:
    train: Path
    scored: Path
    unlabelled: Path | None = None


@dataclass(frozen=True)
class Set:
    write: Callable[[Path, Path, bool], Files]
    """Takes the data folder, a folder to write in, and whether to score the test rows."""
    metric: str = "accuracy"
    model: str = ENCODER
    flags: tuple[str, ...] = ()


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


def _shuffled(rows: Sequence) -> list:
    return random.Random(0).sample(rows, len(rows))


def _spare_rows(whole: list[Row], used: list[Row]) -> list[Row]:
    """Return one row for each text that is not used, in a fixed random order."""
    taken = {text for text, _ in used}
    return _shuffled(list({row[0]: row for row in whole if row[0] not in taken}.values()))


def _fixed_split(name: str, shots: int, data: Path, out: Path, test: bool) -> Files:
    """The published sample. Both sizes of a set share their development and unlabelled rows."""
    parts = (f"train_{shots}", "train_10", "train", "test")
    sample, largest, whole, test_rows = (read_csv(data / name / f"{part}.csv") for part in parts)
    spare = _spare_rows(whole, sample + largest + test_rows)
    unlabelled = [(text,) for text, _ in spare[DEV_ROWS:][:UNLABELLED_ROWS]]
    return Files(
        write_csv(out / "train.csv", sample),
        write_csv(out / "scored.csv", test_rows if test else spare[:DEV_ROWS]),
        write_csv(out / "unlabelled.csv", unlabelled, ("text",)),
    )


def draw(whole: list[Row], test_rows: list[Row], shots: int) -> tuple[list[Row], list[Row]]:
    """One seeded draw of ``shots`` rows a class, and the rest. No text is in the test file."""
    sample, spare, counts = [], [], Counter()
    for row in _spare_rows(whole, test_rows):
        counts[row[1]] += 1
        (sample if counts[row[1]] <= shots else spare).append(row)
    return sample, spare


def _drawn_split(
    whole: list[Row], test_rows: list[Row], shots: int, out: Path, test: bool
) -> Files:
    sample, spare = draw(whole, test_rows, shots)
    return Files(
        write_csv(out / "train.csv", sample),
        write_csv(out / "scored.csv", test_rows if test else spare[:DEV_ROWS]),
    )


def read_trec(data: Path) -> tuple[list[Row], list[Row]]:
    """Return the training and the test questions, with their coarse labels."""
    whole, test_rows = (
        [(line.partition(" ")[2], line.partition(":")[0]) for line in _lines(data / "trec" / name)]
        for name in ("train_5500.label", "TREC_10.label")
    )
    return whole, test_rows


def _trec(data: Path, out: Path, test: bool) -> Files:
    return _drawn_split(*read_trec(data), 32, out, test)


def _sst5(data: Path, out: Path, test: bool) -> Files:
    whole, test_rows = (read_csv(data / "sst5" / name) for name in ("train.csv", "test.csv"))
    return _drawn_split(whole, test_rows, 40, out, test)


def _hold_out(rows: Sequence) -> tuple[list, list]:
    """Split a set that is otherwise trained on whole into training and development rows."""
    mixed, held = _shuffled(rows), min(len(rows) // 5, DEV_ROWS)
    return mixed[held:], mixed[:held]


def _images(data: Path, out: Path, test: bool) -> Files:
    source = data / "tiny_imagenet10"
    if test:
        return Files(source / "train", source / "val")
    files = Files(out / "train", out / "scored")
    parts = _hold_out(sorted(source.glob("train/*/*")))
    for folder, images in zip((files.train, files.scored), parts, strict=True):
        for image in images:
            (folder / image.parent.name).mkdir(parents=True, exist_ok=True)
            shutil.copyfile(image, folder / image.parent.name / image.name)
    return files


def _wnut(data: Path, out: Path, test: bool) -> Files:
    train = data / "wnut17" / "wnut17train.conll"
    if test:
        return Files(train, train.with_name("emerging.dev.conll"))
    files = Files(out / "train.conll", out / "scored.conll")
    parts = _hold_out(re.split(r"\n\s*\n", train.read_text("utf-8").strip()))
    for path, sentences in zip((files.train, files.scored), parts, strict=True):
        path.write_text("\n\n".join(sentences) + "\n", "utf-8")
    return files


def _stsb(data: Path, out: Path, test: bool) -> Files:
    whole, test_rows = (
        [tuple(line.split("\t")[-3:]) for line in _lines(data / "glue" / "stsb" / name)[1:]]
        for name in ("train.tsv", "dev.tsv")
    )
    train, scored = (whole, test_rows) if test else _hold_out(whole)
    header = ("sentence1", "sentence2", "score")
    return Files(
        write_csv(out / "train.csv", train, header), write_csv(out / "scored.csv", scored, header)
    )


def _multi30k(data: Path, out: Path, test: bool) -> Files:
    def pairs(name: str) -> list[Row]:
        sides = (_lines(data / "multi30k" / f"{name}.{language}") for language in ("de", "en"))
        return list(zip(*sides, strict=True))

    test_rows = pairs("test_2016_flickr")
    spare = _spare_rows(pairs("train"), test_rows)
    return Files(
        write_csv(out / "train.csv", spare[:1000], ("de", "en")),
        write_csv(out / "scored.csv", test_rows if test else spare[1000:2000], ("de", "en")),
    )


_CLASSES = ("--task", "classification")
SETS = {
    "banking77-5": Set(partial(_fixed_split, "banking77_fewshot", 5)),
    "banking77-10": Set(partial(_fixed_split, "banking77_fewshot", 10)),
    "hwu64-5": Set(partial(_fixed_split, "hwu64", 5)),
    "hwu64-10": Set(partial(_fixed_split, "hwu64", 10)),
    "trec-32": Set(_trec),
    "sst5-40": Set(_sst5, flags=_CLASSES),
    "tiny_imagenet10": Set(_images, model="timm/resnet18.a1_in1k"),
    "wnut17": Set(_wnut, "f1", flags=("--task", "tokens")),
    "stsb": Set(
        _stsb, "pearson", flags=("--text", "sentence1", "--text", "sentence2", "--label", "score")
    ),
    "multi30k": Set(_multi30k, "bleu", "scratch/transformer", ("--source", "de", "--target", "en")),
}
