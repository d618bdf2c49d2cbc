"""Usage: python -m benchmarks.few_labels [peers] [unlabelled] [tasks]

Runs what has no stored score yet, and prints Markdown tables. TORCHDROP_DATA names the folder of
the public data. Run it with nothing else running.
"""

from __future__ import annotations

import argparse
import os
import shutil
import sys
from pathlib import Path

from benchmarks.few_labels import results
from benchmarks.few_labels.contenders import CONTENDERS, Job
from benchmarks.few_labels.process import RunFailedError
from benchmarks.few_labels.sets import SETS
from benchmarks.few_labels.suites import SUITES
from torchdrop.training.hardware import choose_device, choose_precision


def main(arguments: list[str] | None = None) -> int:
    options, failures = _parse(arguments), 0
    for name in options.suites or ["peers"]:
        suite = SUITES[name]
        budget = options.budget or suite.budget
        keys = [
            {"set": set_name, "contender": contender, "rows": options.rows, "budget": budget}
            for set_name in suite.sets
            for contender in suite.contenders
            if set_name in options.sets and contender in options.contenders
        ]
        for key in [] if options.table else keys:
            stored = any(results.is_same(key, run) for run in results.load(options.results))
            if options.again or not stored:
                failures += not _run(key, options)
        shown = results.tables(results.load(options.results), suite, options.rows, budget)
        print(f"\n## {name}\n\n{shown}", flush=True)
    return int(failures > 0)


def _run(key: results.Run, options: argparse.Namespace) -> bool:
    """Run one contender on one set and store its score. Return whether it succeeded."""
    chosen, name = SETS[key["set"]], "-".join(map(str, key.values()))
    folder = options.work / name
    # An interrupted run starts again, or else it would have had more time than the others.
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    files = chosen.write(Path(os.environ["TORCHDROP_DATA"]), folder, options.rows == "test")
    _download(chosen.model)
    precision = choose_precision("auto", choose_device())  # the peers' trainers get fit's
    os.environ["ACCELERATE_MIXED_PRECISION"] = "no" if precision == "fp32" else precision
    os.environ["OMP_NUM_THREADS"] = str(options.threads)
    print(f"{name}: ", end="", file=sys.stderr, flush=True)
    try:
        job = Job(chosen, files, key["budget"], folder)
        run = CONTENDERS[key["contender"]](job)
    except RunFailedError as error:
        print(f"failed: {error}", file=sys.stderr)
        return False
    results.add(options.results, {**key, "threads": options.threads, "precision": precision, **run})
    print(f"{run['score']} in {run['seconds']:.0f} s", file=sys.stderr)
    return True


def _download(model: str) -> None:
    """Fetch a model before the clock starts."""
    from huggingface_hub import snapshot_download

    if not model.startswith("scratch/"):
        snapshot_download(model, allow_patterns=["*.json", "*.txt", "model.safetensors"])


def _parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", help=f"any of {', '.join(SUITES)}; peers by default")
    add("--sets", nargs="+", choices=SETS, default=SETS, help="run only these")
    add("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS, help="run only these")
    add("--rows", choices=["dev", "test"], default="dev", help="test is for the final run")
    add("--budget", type=int, metavar="SECONDS", help="in place of the suite's own")
    threads = os.environ.get("OMP_NUM_THREADS") or os.cpu_count()
    add("--threads", type=int, default=threads, help="for every contender")
    add("--again", action="store_true", help="also run what has a stored score, and replace that")
    add("--table", action="store_true", help="only print the stored scores")
    add("--results", type=Path, default=Path(__file__).with_name("results.json"))
    add("--work", type=Path, default=Path("runs/few_labels"), help="for models and logs")
    options = parser.parse_args(arguments)
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"no suite {min(unknown)!r}; choose from {', '.join(SUITES)}")
    if not options.table and not os.environ.get("TORCHDROP_DATA"):
        parser.error("set TORCHDROP_DATA to the folder of the public data")
    return options


if __name__ == "__main__":
    sys.exit(main())
