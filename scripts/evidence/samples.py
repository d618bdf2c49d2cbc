"""Writes the TREC samples that the few-label studies train and score on."""

import random
from pathlib import Path

from benchmarks.few_labels.sets import DEV_ROWS, draw, read_trec, write_csv
from scripts.evidence.designs import FILES

_SHOTS, _WRONG_SHARE = 32, 0.2
_TUNING_ROWS, _CURVE_ROWS, _TEST_ROWS, _MORE_ROWS = 1000, 300, 2000, 1000


def write_samples() -> None:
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
    Path(FILES).mkdir(parents=True, exist_ok=True)
    for name, rows in files.items():
        write_csv(Path(FILES, f"{name}.csv"), rows)
