"""``python -m scripts.evidence [STUDY[:SEED] ...]``: runs studies; with none, rewrites the docs.

Run it at the root of a clone, with the data sets in ``data/``. It resumes where it was stopped.
Set ``OMP_NUM_THREADS=1``, so that costs are processor time, which other programs do not inflate.
``STUDY:tune`` stops after the tuning, so that its choices can be committed before any test score.
"""

import shlex
import shutil
import sys
from pathlib import Path

from scripts.evidence import pruning, running
from scripts.evidence.designs import DESIGNS
from scripts.evidence.figures import figures
from scripts.evidence.pages import pages
from scripts.evidence.samples import write_samples
from scripts.evidence.studies import STUDIES, command
from torchdrop.cli import main

_NAMES = (*DESIGNS, "prune", *STUDIES)


def _run(name: str, part: str) -> None:
    if name in STUDIES:
        arguments = shlex.split(" ".join(command(name)))[1:]
        if status := main(arguments):
            sys.exit(status)
        shutil.copy(Path(arguments[-1]) / "comparison.json", running.RESULTS / f"{name}.json")
        return
    write_samples()
    if name in DESIGNS:
        running.tune(name)
    seeds = range(DESIGNS[name].seeds if name in DESIGNS else pruning.SEEDS)
    for seed in [] if part == "tune" else [int(part)] if part else seeds:
        if name in DESIGNS:
            running.time_methods(name, seed)
            running.run(name, seed)
        else:
            pruning.run(seed)


if __name__ == "__main__":
    for name, _, part in (argument.partition(":") for argument in sys.argv[1:]):
        if name not in _NAMES:
            sys.exit(f"There is no study {name!r}. The studies are: {', '.join(_NAMES)}.")
        _run(name, part)
    if not sys.argv[1:]:
        for path, text in pages().items():
            path.write_text(text, "utf-8")
        for file, drawing in figures().items():
            (running.RESULTS / file).write_bytes(drawing)
