"""Every public set loads whole without a flag for its columns, and trains."""

import json

import pytest

from tests.tasks import tiny
from torchdrop.cli import main
from torchdrop.tasks.registry import load_corpus

PAIR = ["sentence1", "sentence2"]
SETS = [
    ("glue/cola/train.tsv", "dev.tsv", [8551, 1043], ["3"], "1", 2),
    ("glue/mrpc/train.tsv", "dev.tsv", [3668, 408], ["#1 String", "#2 String"], "Quality", 2),
    ("glue/rte/train.tsv", "dev.tsv", [2490, 277], PAIR, "label", 2),
    ("glue/stsb/train.tsv", "dev.tsv", [5749, 1500], PAIR, "score", 0),
    ("glue/sst2/train.tsv", "dev.tsv", [67349, 872], ["sentence"], "label", 2),
    ("glue/qnli/train.tsv", "dev.tsv", [320, 5463], ["question", "sentence"], "label", 2),
    ("glue/mnli/train.tsv", "dev.tsv", [240, 240], PAIR, "gold_label", 3),
    ("glue/qqp/train.tsv", "dev.tsv", [8000, 2000], ["3", "4"], "5", 2),
    ("trec/train_5500.label", "TREC_10.label", [5452, 500], ["text"], "label", 6),
    ("ag_news/test.csv", "", [7600], ["1", "2"], "0", 4),
    ("banking77/train.csv", "test.csv", [10003, 3080], ["text"], "category", 77),
    ("imdb/train", "test", [500, 500], ["text"], "label", 2),
    ("cifar10/train.parquet", "test.parquet", [10000, 5000], ["img"], "label", 10),
    ("cifar100/train.parquet", "test.parquet", [5000, 2000], ["img"], "label", 100),
    ("tiny_imagenet10/train", "val", [1000, 200], ["image"], "label", 10),
    ("multi30k/train", "val test_2016_flickr", [29000, 1014, 1000], ["de"], "en", 0),
    ("iwslt14_de_en/train", "valid test", [8627, 7283, 6750], ["de"], "en", 0),
]


@pytest.mark.parametrize(
    ("train", "others", "rows", "inputs", "label", "classes"), SETS, ids=[s[0] for s in SETS]
)
def test_a_public_set_loads_whole_and_trains(
    data_dir, tmp_path, monkeypatch, train, others, rows, inputs, label, classes
):
    def load_and_shorten_eval(*args, **kwargs):
        corpus = load_corpus(*args, **kwargs)
        counted.extend(map(len, corpus.splits.values()))
        for name in corpus.splits.keys() - {"train"}:
            corpus.splits[name] = corpus.splits[name].select(range(4))
        return corpus

    counted, train = [], data_dir / train
    monkeypatch.setattr("torchdrop.training.inputs.load_corpus", load_and_shorten_eval)
    if inputs == ["de"]:
        flags = ["--model", "scratch/transformer", "--source", "de", "--target", "en", "--beams", 1]
        flags += ["--max-length", 24]
    elif inputs[0] in ("img", "image"):
        flags = ["--model", "scratch/vit"]
    else:
        flags = ["--model", tiny.save_text_model(tmp_path / "bert")]
    for flag, name in zip(("--eval", "--test"), others.split(), strict=False):
        flags += [flag, train.with_name(name)]
    flags += ["--train", train, "--out", tmp_path / "run", "--method", "unidrop+moredrop"]
    flags += ["--max-steps", 3, "--batch-size", 4 if others else 128, "--limit", 12]
    assert main(["train", *map(str, flags)]) == 0
    result = json.loads((tmp_path / "run/result.json").read_text())
    assert counted == rows
    assert result["columns"] == {"inputs": inputs, "label": label}
    assert (len(result["labels"] or ()), result["steps"]) == (classes, 3)
