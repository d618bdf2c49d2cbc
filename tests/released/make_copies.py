"""Stores what commit a9aeed7 wrote for a file with repeated rows, and line breaks in its cells.

It runs only in that commit's tree, with this folder copied in:

    PYTHONPATH=src python -m tests.released.make_copies tests/released/format_1_copies
"""

import contextlib
import csv
import shutil
import sys
from pathlib import Path

import torch
import transformers as hf

from tests.released.checks import LATER
from tests.released.make import command, interrupted, shrink

FLAGS = "--train pairs.csv --model encoder --batch-size 8 --precision fp32"
# The model is deep, and --lr is left out, since the default for such a probe has changed.
TRAIN = f"train {FLAGS} --head probe --method dropout:p=0.1 --epochs 3"
COMPARE = (
    f"compare {FLAGS} --lr 0.03 --epochs 2 --method dropout:p=0.3 --folds 2 --seeds 2 --jobs 1 "
    "--no-models"
)


def make(folder):
    torch.set_num_threads(1)
    shutil.copytree(LATER / "encoder", folder / "encoder")
    with contextlib.chdir(folder):
        shrink("encoder", hf.AutoModel, num_hidden_layers=7)
        with (LATER / "pairs.csv").open(newline="") as file:
            header, *rows = csv.reader(file)
        rows = [[first.replace(" ", "\n"), *rest] for first, *rest in rows[:15]]
        with Path("pairs.csv").open("w", newline="") as file:
            csv.writer(file).writerows([header, *rows, *rows])
        command(f"{TRAIN} --out finished")
        shutil.rmtree("finished/model")
        interrupted(f"{TRAIN} --out unfinished", after_steps=5)
        command(f"{COMPARE} --out comparison")
        for unread in "plots", "best":
            shutil.rmtree(f"comparison/{unread}", ignore_errors=True)
        Path("comparison/report.html").unlink()


if __name__ == "__main__":
    make(Path(sys.argv[1]).resolve())
