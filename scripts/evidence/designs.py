"""The tuned studies: each one's flags, and the settings that each method may choose among."""

from __future__ import annotations

from dataclasses import dataclass

FILES = "runs/evidence/files"
"""Where the samples that no public file holds are written."""
TUNING_SEED = 100
"""No comparison uses it, so a setting that was lucky with this seed gains nothing by that."""


@dataclass(frozen=True)
class Design:
    """A study whose methods are tuned on development rows, and then compared on test rows.

    Args:
        flags: What every run has, one line of the command each.
        tuning: What a tuning run adds. Its --test, if it has one, is the development set.
        final: What a run of the comparison adds.
        methods: For each method, its settings: a sweep, or specs with " | " between them. Flags
            may follow a single setting.
        baseline: The method that the others are compared with.
        seeds: How many runs of each method are compared.
        timing: What a short run adds. If given, costs come from such runs, as the full ones are
            too long to be done on one machine.
    """

    flags: tuple[str, ...]
    tuning: str
    final: str
    methods: dict[str, str]
    baseline: str = "Dropout"
    seeds: int = 4
    timing: str = ""


def _on_dropout(*specs: str, p: float = 0.1) -> str:
    return " | ".join(f"dropout:p={p}+{spec}" for spec in specs)


def _few_labels(train: str) -> Design:
    return Design(
        (
            "--model sentence-transformers/all-MiniLM-L6-v2 --head probe --probe-temperature 3.5",
            f"--train {FILES}/{train}.csv --metric accuracy --max-steps 110 --lr 1e-4",
            "--precision fp32",
        ),
        tuning=f"--eval {FILES}/dev.csv --eval-every 110",
        final=f"--eval {FILES}/curve.csv --test {FILES}/test.csv --eval-every 22",
        methods={
            "No dropout": "none",
            "Dropout": "dropout:p=0.1/0.2",
            "UniDrop": "unidrop:structure=0/0.1",
            "MoReDrop": "moredrop:p=0.1/0.2",
            "MoReDropL": "moredropl:p=0.1/0.3",
            "R-Drop": "rdrop:p=0.1/0.2",
            "SimCut": "simcut:p=0.05/0.15",
        },
    )


_HALF = "unidrop:feature=0.05,structure=0.05,data=0.1"
_DECODER_ONLY = "unidrop:structure=0+layerdrop:target=decoder"
_AS_FAIRSEQ = "dropout:p=0.3+featuredropout:p=0"  # none on attention weights or activations

DESIGNS = {
    "trec": _few_labels("train"),
    "trec-noisy": _few_labels("noisy"),
    "translation": Design(
        (
            "--model scratch/transformer --source de --target en --train data/multi30k/train",
            "--limit 600 --holdout 0.01 --max-steps 1100 --batch-tokens 768 --vocab-size 1200",
            "--beams 1 --precision fp32",
        ),
        tuning="--test data/multi30k/val --eval-every 1100",
        final="--test data/multi30k/test_2016_flickr --eval-every 220",
        # Each method has its paper's setting, and a lighter one.
        methods={
            "Dropout": "dropout:p=0.1/0.2/0.3",
            "Feature dropout": _on_dropout("featuredropout", "featuredropout:p=0.05"),
            "Structure dropout": _on_dropout("layerdrop", "layerdrop:p=0.05"),
            "Data dropout": _on_dropout("tokendropout", "tokendropout:p=0.1"),
            "UniDrop": _on_dropout("unidrop", _HALF),
            "UniDrop, decoder LayerDrop": _on_dropout(
                _DECODER_ONLY,
                "unidrop:feature=0.05,structure=0,data=0.1+layerdrop:p=0.05,target=decoder",
            ),
            "UniDrop + R-Drop": _on_dropout(
                "unidrop+rdrop:weight=2.5", f"{_HALF}+rdrop:weight=0.5"
            ),
            "UniDrop + SimCut": _on_dropout("unidrop+simcut", f"{_HALF}+simcut:weight=0.6"),
            "UniDrop + MoReDrop": _on_dropout("unidrop+moredrop", f"{_HALF}+moredrop"),
        },
        seeds=3,
    ),
    "multi30k": Design(
        (
            f"--model scratch/transformer --source de --target en --train {FILES}/pairs",
            "--eval data/multi30k/val --schedule inverse-sqrt --warmup 500 --max-grad-norm 0",
            "--max-steps 30000 --keep best",
        ),
        tuning="--eval-every 500 --patience 5",
        # No patience here: a noisy peak can hide a slow rise for over 5,000 steps.
        final=f"--eval-every 1000 --test {FILES}/test_pairs",
        timing="--max-steps 400 --eval-every 400 --beams 1 --precision fp32",
        # A tuned method has four settings. R-Drop's fourth, dropout:p=0.1+unidrop+rdrop:weight=2,
        # has no score: it was far behind at 4,500 steps, and was stopped.
        methods={
            "Dropout": f"dropout:p=0.1 | dropout:p=0.2 | dropout:p=0.3 | {_AS_FAIRSEQ}",
            "UniDrop": " | ".join(
                [_on_dropout("unidrop"), _on_dropout("unidrop", _HALF, _DECODER_ONLY, p=0.2)]
            ),
            "UniDrop + R-Drop": _on_dropout(
                *(f"{_HALF}+rdrop:weight={weight}" for weight in (0.5, 2)),
                f"{_DECODER_ONLY}+rdrop:weight=0.5",
                p=0.2,
            ),
            "Default UniDrop": _on_dropout("unidrop", p=0.2),
        },
    ),
    "cifar10": Design(
        (
            "--model scratch/resnet18-quarter --train data/cifar10/train.parquet",
            "--limit 500 --holdout 0.15 --epochs 45 --batch-size 32 --lr 0.03 --precision fp32",
        ),
        tuning="--eval-every 720",
        final="--test data/cifar10/test.parquet --eval-every 144",
        methods={
            "Untouched": "default",
            "Dropout": "dropout:p=0.1/0.3",
            "DropPath": "droppath:p=0.1/0.3",
            "DropBlock": "dropblock:p=0.1/0.3,block_size=3",
            "MoReDropL": "moredropl:p=0.1/0.3,alpha=0.5",
            "DropPath + MoReDrop": "droppath:p=0.1/0.3+moredrop:alpha=0.5",
            "DropBlock + MoReDrop": "dropblock:p=0.1/0.3,block_size=3+moredrop:alpha=0.5",
        },
        baseline="Untouched",
        seeds=3,
    ),
    "vit": Design(
        (
            "--model scratch/vit --train data/cifar10/train.parquet --limit 600 --holdout 0.05",
            "--batch-size 32 --epochs 40 --precision fp32",
        ),
        tuning="",
        final="--test data/cifar10/test.parquet --eval-every 152",
        methods={
            "Untouched": "default",
            "Half as long": "default --epochs 20",
            "DropPath": "droppath:p=0.3,by_depth=false",
            "PatchDropout": "patchdropout:p=0.5",
        },
        baseline="Untouched",
        seeds=3,
    ),
}
