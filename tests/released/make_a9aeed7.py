"""Stores what commit a9aeed7 added to format 1: fits, probes, entities and four methods.

It runs only in that commit's tree, with this folder's Python files copied in:

    PYTHONPATH=src python -m tests.released.make_a9aeed7 tests/released/format_1_a9aeed7
"""

import contextlib
import csv
import itertools
import pickle
import random
import sys
from pathlib import Path
from unittest.mock import patch

import torch
import transformers as hf
from torchdrop.study.fitting.jobs import FoldJob

from tests.in_process import InThisProcess
from tests.released import models, surface
from tests.released.make import (
    command,
    interrupted,
    make_pickles,
    make_values,
    predicted,
    write_json,
)
from tests.tasks.tiny import CUES, SPECIAL
from torchdrop.study import fit
from torchdrop.study.runner.worker import perform

_TEXT = """the a film was very plot and it long story actor music scene end slow camera night song
old new hero town war love rain dog ship gold road king child door light voice dream fire"""
WORDS = _TEXT.split()
NAMES = {"anna": "PER", "omar": "PER", "paris": "LOC", "lima": "LOC"}
FLAGS = "--model encoder --batch-size 8 --precision fp32"
PROBE = f"train {FLAGS} --head probe --method dropout:p=0.1 --lr 0.01 --epochs 3"
RUNS = {"probe": "reviews.csv", "pairs": "pairs.csv"}
FIT = f"fit reviews.csv {FLAGS} --max-steps 4 --jobs 1"
BUDGET = 10


def write_csv(path, rows):
    with Path(path).open("w", newline="") as file:
        csv.writer(file).writerows(rows)


def make_inputs():
    rng, labels = random.Random(0), list(CUES) * 10

    def words(*given):
        chosen = [*given, *rng.sample(WORDS, rng.randint(4, 7))]
        return rng.sample(chosen, len(chosen))

    def review(label):
        return " ".join(words(CUES[label]))

    write_csv("reviews.csv", [("text", "label"), *((review(label), label) for label in labels)])
    others = rng.choices(labels, k=len(labels))
    pairs = [
        (review(a), review(b), "same" if a == b else "other")
        for a, b in zip(labels, others, strict=True)
    ]
    write_csv("pairs.csv", [("first", "second", "label"), *pairs])
    sentences = [words(*rng.sample(list(NAMES), 2)) for _ in labels]
    tags = {name: f"B-{kind}" for name, kind in NAMES.items()}
    blocks = ["".join(f"{word} {tags.get(word, 'O')}\n" for word in each) for each in sentences]
    Path("entities.conll").write_text("\n".join(blocks))
    Path("sentences.txt").write_text("".join(" ".join(each) + "\n" for each in sentences))
    make_encoder(Path("encoder"))


def make_encoder(folder):
    """A tiny BERT without dropout, laid out as all-MiniLM-L6-v2 is."""
    vocab = {word: i for i, word in enumerate([*SPECIAL, *WORDS, *CUES.values(), *NAMES])}
    hf.BertTokenizer(vocab=vocab).save_pretrained(folder)
    config = hf.BertConfig(
        vocab_size=len(vocab),
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=8,
        max_position_embeddings=32,
        initializer_range=0.1,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
    )
    torch.manual_seed(0)
    hf.BertModel(config).save_pretrained(folder)
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for i, (kind, path) in enumerate(paths.items())
    ]
    write_json(folder / "modules.json", modules)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 32, "do_lower_case": False})
    (folder / "1_Pooling").mkdir()
    modes = ("cls_token", "mean_tokens", "max_tokens", "mean_sqrt_len_tokens")
    pooling = {f"pooling_mode_{mode}": mode == "mean_tokens" for mode in modes}
    write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": 8} | pooling)


def make_runs():
    expected = {}
    for name, rows in RUNS.items():
        train = f"{PROBE} --train {rows}"
        command(f"{train} --out {name}")
        interrupted(f"{train} --out unfinished_{name}", after_steps=5)
        expected[name] = {"train": train} | predicted(f"predict {name} {rows}")
    train = f"train {FLAGS} --train entities.conll --method rdrop:p=0.1 --lr 0.03 --max-steps 30"
    command(f"{train} --out entities")
    return expected | {"entities": {"train": train} | predicted("predict entities sentences.txt")}


@contextlib.contextmanager
def small_search(interrupt_at=None):
    """Search six recipes on two folds, in this process. Press Ctrl-C as one fold's run starts."""
    folds = itertools.count(1)

    class Worker(InThisProcess):
        def send(self, assignment):
            if hasattr(assignment, "pickled_job"):
                job = pickle.loads(assignment.pickled_job)
                if isinstance(job, FoldJob) and next(folds) == interrupt_at:
                    raise KeyboardInterrupt
                perform(assignment, self)

    changes = {
        "runner.local.LocalRunner._start_worker": lambda runner: Worker(None),
        "runner.local.LocalRunner._wait_for_workers": lambda runner, timeout: [
            worker for worker in runner._workers if worker.events
        ],
        "fitting.trials.MOST_TRIALS": 6,
        "fitting.plan._MOST_HELD_OUT_ROWS": 24,
        "fitting.plan._RUNS_FOR_EACH_FOLD": 1,
    }
    with contextlib.ExitStack() as stack:
        stack.enter_context(patch("joblib.cpu_count", lambda: 1))
        for name, value in changes.items():
            stack.enter_context(patch(f"torchdrop.study.{name}", value))
        yield


def make_fits():
    with small_search():
        command(f"{FIT} --budget {BUDGET}s --out fit")
    flags = {"batch_size": 8, "precision": "fp32", "max_steps": 4, "jobs": 1}
    result = fit("reviews.csv", model="encoder", budget=BUDGET, out="fit", **flags)
    Path("pickles/fit_result.pkl").write_bytes(pickle.dumps(result))
    with small_search(interrupt_at=8):
        command(f"{FIT} --budget {BUDGET}s --out unfinished_fit", status=130)
    for page in Path().glob("*/report.html"):  # it is large, and nothing reads it back
        page.unlink()
    return {
        name: {"fit": FIT, "budget": BUDGET} | predicted(f"predict {name} reviews.csv")
        for name in ("fit", "unfinished_fit")
    }


def make(folder):
    torch.set_num_threads(1)
    folder.mkdir()
    with contextlib.chdir(folder):  # so that every stored path is relative
        write_json("surface.json", {"library": surface.library(), "commands": surface.commands()})
        expected = {"models": make_pickles(models.LATER_PICKLES), "values": make_values()}
        make_inputs()
        write_json("expected.json", expected | {"runs": make_runs() | make_fits()})


if __name__ == "__main__":
    make(Path(sys.argv[1]))
