"""Counts the library's own Python calls in one MoReDrop forward of a small MLP.

Run it as ``python -m benchmarks.calls``. It measures how much code a reader follows for one batch.
"""

import sys
from itertools import pairwise
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import torchdrop as td


def files_called():
    """The source file of each call, in order. A generator counts each time that it resumes."""
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 3))
    td.apply(model, td.MoReDrop(p=0.2), loss_fn=F.cross_entropy)
    x, labels = torch.randn(16, 8), torch.arange(16) % 3
    for _ in range(3):  # past the checks of the first passes
        model(x, labels=labels).loss.backward()
    package, files = str(Path(td.__file__).parent), []

    def record(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(package):
            files.append(frame.f_code.co_filename)

    sys.setprofile(record)
    try:
        model(x, labels=labels)
    finally:
        sys.setprofile(None)
    return files


if __name__ == "__main__":
    files = files_called()
    changes = sum(before != after for before, after in pairwise(files))
    print(f"{len(files)} calls in {len(set(files))} files, with {changes} changes of file")
