"""Usage: python -m benchmarks.in_use [wrong_labels] [next_rows] [novelty] [long_texts] [serving]

Runs each case that has no stored result yet, and prints Markdown tables. TORCHDROP_DATA names the
folder of the public data. Run `serving` with nothing else running.
"""

from __future__ import annotations

import argparse
import json
import os
import tempfile
from pathlib import Path

from benchmarks.in_use import long_texts, next_rows, novelty, serving, wrong_labels
from torchdrop.storage import write_atomically

STUDIES = {
    module.__name__.rpartition(".")[2]: module
    for module in (wrong_labels, next_rows, novelty, long_texts, serving)
}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="*", help="all of them by default")
    parser.add_argument("--table", action="store_true", help="only print the stored results")
    parser.add_argument("--results", type=Path, default=Path(__file__).with_name("results.json"))
    options = parser.parse_args(arguments)
    if unknown := set(options.studies) - set(STUDIES):
        parser.error(f"no study {min(unknown)!r}; choose from {', '.join(STUDIES)}")
    runs = json.loads(options.results.read_bytes()) if options.results.exists() else []
    for name in options.studies or STUDIES:
        for case in [] if options.table else STUDIES[name].CASES:
            if not any((run["study"], run["case"]) == (name, case) for run in runs):
                with tempfile.TemporaryDirectory() as work:
                    found = STUDIES[name].measure(
                        Path(os.environ["TORCHDROP_DATA"]), Path(work), **case
                    )
                runs.append({"study": name, "case": case, **found})
                lines = ",\n".join(map(json.dumps, runs))
                write_atomically(options.results, f"[\n{lines}\n]\n".encode())
        if own := [run["case"] | run for run in runs if run["study"] == name]:
            print(f"\n## {name}\n\n{STUDIES[name].table(own)}", flush=True)


if __name__ == "__main__":
    main()
