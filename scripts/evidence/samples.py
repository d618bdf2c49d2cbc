"""Writes the samples of TREC and Multi30k that the studies train and score on."""

import random
from pathlib import Path

from benchmarks.few_labels.sets import DEV_ROWS, draw, read_trec, write_csv
from scripts.evidence.designs import FILES

_SHOTS, _WRONG_SHARE = 32, 0.2
_TUNING_ROWS, _CURVE_ROWS, _TEST_ROWS, _MORE_ROWS = 1000, 300, 2000, 1000
_PAIRS, _MORE_TEST_PAIRS = 6000, 3000


def write_samples() -> None:
    Path(FILES).mkdir(parents=True, exist_ok=True)
    _write_questions()
    _write_pairs()


def _write_pairs() -> None:
    """The 1,000 test pairs are too few, so unused training pairs are added to them."""
    folder = Path("data/multi30k")

    def read(name: str) -> list[tuple[str, str]]:
        sides = [(folder / f"{name}.{x}").read_text("utf-8").splitlines() for x in ("de", "en")]
        return list(zip(*sides, strict=True))

    pairs = list({german: (german, english) for german, english in read("train")}.values())
    random.Random(0).shuffle(pairs)
    test = read("test_2016_flickr") + pairs[_PAIRS:][:_MORE_TEST_PAIRS]
    for name, rows in {"pairs": pairs[:_PAIRS], "test_pairs": test}.items():
        for language, lines in zip(("de", "en"), zip(*rows, strict=True), strict=True):
            Path(FILES, f"{name}.{language}").write_text("\n".join(lines) + "\n", "utf-8")


def _write_questions() -> None:
    """TREC's own 500 test questions are too few, so the test rows are unused training questions."""
    sample, spare = draw(*read_trec(Path("data")), _SHOTS)
    labels, rng, noisy = sorted({label for _, label in sample}), random.Random(0), list(sample)
    for index in rng.sample(range(len(sample)), round(_WRONG_SHARE * len(sample))):
        text, label = sample[index]
        noisy[index] = (text, rng.choice([other for other in labels if other != label]))
    files = {
        "train": sample,
        "noisy": noisy,
        "more": spare[DEV_ROWS + _TEST_ROWS :][:_MORE_ROWS],
        "dev": spare[:_TUNING_ROWS],
        "curve": spare[:_CURVE_ROWS],
        "test": spare[DEV_ROWS:][:_TEST_ROWS],
    }
    for name, rows in files.items():
        write_csv(Path(FILES, f"{name}.csv"), rows)
