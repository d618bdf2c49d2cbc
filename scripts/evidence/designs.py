"""The tuned studies: each one's flags, and the settings that each method may choose among."""

from __future__ import annotations

from dataclasses import dataclass

FILES = "runs/evidence/files"
"""Where the samples that no public file holds are written."""


@dataclass(frozen=True)
class Design:
    """A study whose methods are tuned on development rows, and then compared on test rows.

    Args:
        flags: What every run has, one line of the command each.
        tuning: What a tuning run adds. Its --test, if it has one, is the development set.
        final: What the comparison adds.
        methods: For each method, a sweep of its settings. The first is the baseline.
    """

    flags: tuple[str, ...]
    tuning: str
    final: str
    methods: dict[str, str]


def _on_dropout(spec: str) -> str:
    return f"dropout:p=0.1/0.2+{spec}"


def _few_labels(train: str) -> Design:
    return Design(
        (
            "--model sentence-transformers/all-MiniLM-L6-v2 --head probe --probe-temperature 3.5",
            f"--train {FILES}/{train}.csv --metric accuracy --max-steps 110 --lr 1e-4",
        ),
        tuning=f"--eval {FILES}/dev.csv --eval-every 110",
        final=f"--eval {FILES}/curve.csv --test {FILES}/test.csv --eval-every 22 --seeds 3",
        methods={
            "Dropout": "dropout:p=0.1/0.2",
            "UniDrop": "unidrop:structure=0/0.1",
            "MoReDrop": "moredrop:p=0.1/0.2",
            "MoReDropL": "moredropl:p=0.1/0.3",
            "R-Drop": "rdrop:p=0.1/0.2",
            "SimCut": "simcut:p=0.05/0.15",
        },
    )


DESIGNS = {
    "trec": _few_labels("train"),
    "trec-noisy": _few_labels("noisy"),
    "multi30k": Design(
        (
            "--model scratch/transformer --source de --target en --train data/multi30k/train",
            "--limit 600 --holdout 0.01 --max-steps 1100 --batch-tokens 768 --vocab-size 1200",
            "--beams 1",
        ),
        tuning="--test data/multi30k/val --eval-every 1100",
        final="--test data/multi30k/test_2016_flickr --eval-every 220 --seeds 3",
        methods={
            "Dropout": "dropout:p=0.1/0.2/0.3",
            "Feature dropout": _on_dropout("featuredropout"),
            "Structure dropout": _on_dropout("layerdrop"),
            "Data dropout": _on_dropout("tokendropout"),
            "UniDrop": _on_dropout("unidrop"),
            "UniDrop, decoder LayerDrop": _on_dropout(
                "unidrop:structure=0+layerdrop:target=decoder"
            ),
            "UniDrop + R-Drop": _on_dropout("unidrop+rdrop:weight=2.5"),
            "UniDrop + SimCut": _on_dropout("unidrop+simcut"),
            "UniDrop + MoReDrop": _on_dropout("unidrop+moredrop"),
        },
    ),
    "cifar10": Design(
        (
            "--model scratch/resnet18-quarter --train data/cifar10/train.parquet",
            "--limit 500 --holdout 0.15 --epochs 45 --batch-size 32 --lr 0.03",
        ),
        tuning="--eval-every 720",
        final="--test data/cifar10/test.parquet --eval-every 144 --seeds 3",
        methods={
            "Dropout": "dropout:p=0.1/0.3/0.5",
            "DropPath": "droppath:p=0.1/0.3/0.5",
            "DropBlock": "dropblock:p=0.1/0.3/0.5,block_size=3",
            "MoReDropL": "moredropl:p=0.1/0.3/0.5,alpha=0.5",
            "DropPath + MoReDrop": "droppath:p=0.1/0.3/0.5+moredrop:alpha=0.5",
            "DropBlock + MoReDrop": "dropblock:p=0.1/0.3/0.5,block_size=3+moredrop:alpha=0.5",
        },
    ),
}
