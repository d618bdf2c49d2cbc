"""The studies that tune nothing, as arguments of ``torchdrop compare``, and every study's title."""

_RATES = "p=0.1/0.3/0.5/0.7/0.9"

STUDIES = {
    "rates": (
        "--model google/bert_uncased_L-2_H-128_A-2 --seeds 5",
        "--train data/trec/train_5500.label --test data/trec/TREC_10.label --metric accuracy",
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
    "trec": "TREC",
    "trec-noisy": "TREC with wrong labels",
    "cifar10": "CIFAR-10, ResNet",
    "vit": "CIFAR-10, ViT",
    "multi30k": "Multi30k",
    "translation": "Multi30k, 600 pairs",
    "rates": "TREC, BERT-tiny",
    "cola": "CoLA",
}
ANCHORS = {
    "trec": "few-labels",
    "trec-noisy": "with-wrong-labels",
    "cifar10": "a-resnet-from-scratch",
    "multi30k": "translation-from-scratch",
    "translation": "on-600-pairs",
    "rates": "high-rates",
    "cola": "one-row-at-full-size",
}
WITHOUT_TABLE = ("translation",)
"""Studies that the page shows only through the claims that no larger study tests."""


def command(name: str) -> list[str]:
    """Return the lines of a study's command."""
    first, *others = STUDIES[name]
    last = f"--precision bf16 --no-models --out runs/evidence/{name}"
    return [f"torchdrop compare {first}", *others, last]
