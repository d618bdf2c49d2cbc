"""``python -m scripts.evidence [STUDY ...]``: runs studies, then rewrites the docs' tables.

Run it at the root of a clone, with the data sets in ``data/``. Finished runs are reused.
"""

import shlex
import shutil
import sys
from pathlib import Path

from scripts.evidence.pages import RESULTS, pages
from scripts.evidence.studies import STUDIES, command
from torchdrop.cli import main

if __name__ == "__main__":
    for name in sys.argv[1:]:
        if name not in STUDIES:
            sys.exit(f"There is no study {name!r}. The studies are: {', '.join(STUDIES)}.")
        arguments = shlex.split(" ".join(command(name)))[1:]
        if status := main(arguments):
            sys.exit(status)
        shutil.copy(Path(arguments[-1]) / "comparison.json", RESULTS / f"{name}.json")
        if name == "banking77":  # the README shows it
            shutil.copy(Path(arguments[-1]) / "plots/differences.svg", RESULTS / f"{name}.svg")
    for path, text in pages().items():
        path.write_text(text, "utf-8")
