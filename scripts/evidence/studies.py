"""The studies of docs/evidence.md, as arguments of ``torchdrop compare``."""

_TINY = "--model google/bert_uncased_L-2_H-128_A-2"
_TREC = "--train data/trec/train_5500.label --test data/trec/TREC_10.label --metric accuracy"
_RATES = "p=0.1/0.3/0.5/0.7/0.9"
_FINE_TUNING = (
    "--method unidrop --method moredrop --method moredrop:stop_gradient=true",
    "--method moredrop:single_pass=true --method moredropl --method rdrop --method unidrop+rdrop",
)

STUDIES = {
    "trec": (
        f"{_TINY} --seeds 5",
        _TREC,
        "--limit 1000 --epochs 8 --lr 5e-4 --eval-every 64",
        *_FINE_TUNING,
    ),
    "banking77": (
        f"{_TINY} --seeds 5",
        "--train data/banking77/train.csv --test data/banking77/test.csv --metric accuracy",
        "--limit 770 --epochs 12 --lr 2e-3 --eval-every 100",
        *_FINE_TUNING,
    ),
    "mrpc": (
        f"{_TINY} --seeds 5",
        "--train data/glue/mrpc/train.tsv --test data/glue/mrpc/dev.tsv --metric accuracy",
        "--limit 2000 --epochs 3 --lr 3e-4",
        *_FINE_TUNING,
    ),
    "cifar10": (
        "--model scratch/resnet18-quarter --seeds 3",
        "--train data/cifar10/train.parquet --test data/cifar10/test.parquet",
        "--limit 2000 --epochs 12 --batch-size 64 --lr 0.05 --eval-every 128",
        "--method droppath:p=0.1 --method dropblock:p=0.1 --method moredropl:p=0.1,alpha=0.1",
        "--method droppath:p=0.5+moredrop:alpha=0.1 --method dropblock:p=0.3+moredrop:alpha=0.5",
    ),
    "multi30k": (
        "--model scratch/transformer --seeds 3 --source de --target en",
        "--train data/multi30k/train --eval data/multi30k/test_2016_flickr",
        "--limit 1000 --max-steps 320 --vocab-size 2000 --beams 1 --eval-every 160",
        "--method featuredropout --method layerdrop --method tokendropout --method unidrop",
    ),
    "rates": (
        f"{_TINY} --seeds 5",
        _TREC,
        "--limit 500 --epochs 10 --lr 5e-4 --eval-every 80",
        f"--method dropout:{_RATES} --method rdrop:{_RATES}",
        f"--method moredrop:{_RATES}",
    ),
    "cola": (
        "--preset moredrop-bert-cola --seeds 1",
        "--train data/glue/cola/train.tsv --eval data/glue/cola/dev.tsv",
        "--method moredrop:p=0.2,alpha=1 --method moredrop:p=0.2,alpha=1,stop_gradient=true",
    ),
}
TITLES = {
    "trec": "TREC, BERT-tiny",
    "banking77": "Banking77, BERT-tiny",
    "mrpc": "MRPC, BERT-tiny",
    "cifar10": "CIFAR-10, narrow ResNet",
    "multi30k": "Multi30k, small Transformer",
    "rates": "TREC, 500 rows, BERT-tiny",
    "cola": "CoLA, BERT-base, one seed",
}


def command(name: str) -> list[str]:
    """Return the lines of a study's command."""
    first, *others = STUDIES[name]
    last = f"--precision bf16 --no-models --out runs/evidence/{name}"
    return [f"torchdrop compare {first}", *others, last]
