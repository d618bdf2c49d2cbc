"""Usage: python -m benchmarks.few_labels [peers] [whole] [copies] [unlabelled] [tasks]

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
    for title in options.suites or ["peers"]:
        suite = SUITES[title]
        budget = options.budget or suite.budget
        keys = [
            {"set": name, "draw": draw, "contender": who, "rows": options.rows, "budget": budget}
            | {"threads": options.threads}
            for draw in range(options.draws)
            for name in suite.sets
            for who in suite.contenders
            if name in options.sets and who in options.contenders
            if draw == 0 or SETS[name].is_drawn
        ]
        for key in [] if options.table else keys:
            stored = any(results.is_same(key, run) for run in results.load(options.results))
            if options.again or not stored:
                failures += not _run(key, options)
        runs = [run for run in results.load(options.results) if run["threads"] == options.threads]
        shown = results.tables(runs, suite, options.rows, budget)
        print(f"\n## {title}\n\n{shown}", flush=True)
    return int(failures > 0)


def _run(key: results.Run, options: argparse.Namespace) -> bool:
    """Run one contender on one set and store its score. Return whether it succeeded."""
    chosen, name = SETS[key["set"]], "-".join(map(str, key.values()))
    folder = options.work / name
    # An interrupted run starts again, or else it would have had more time than the others.
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    data = Path(os.environ["TORCHDROP_DATA"])
    files = chosen.write(data, folder, options.rows == "test", key["draw"])
    ours = (
        r for r in results.load(options.results) if results.is_same(key | {"contender": "fit"}, r)
    )
    encoder = next((tuple(run["encoder"]) for run in ours), None)
    precision = choose_precision("auto", choose_device())  # the peers' trainers get fit's
    os.environ["ACCELERATE_MIXED_PRECISION"] = "no" if precision == "fp32" else precision
    os.environ["OMP_NUM_THREADS"] = str(options.threads)
    print(f"{name}: ", end="", file=sys.stderr, flush=True)
    try:
        job = Job(chosen, files, key["budget"], folder, encoder, options.released)
        run = CONTENDERS[key["contender"]](job)
    except RunFailedError as error:
        print(f"failed: {error}", file=sys.stderr)
        return False
    machine = {"machine": options.machine, "precision": precision}
    results.add(options.results, key | machine | run)
    print(f"{run['score']} in {run['seconds']:.0f} s", file=sys.stderr)
    return True


def _parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", help=f"any of {', '.join(SUITES)}; peers by default")
    add("--sets", nargs="+", choices=SETS, default=SETS, help="run only these")
    add("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS, help="run only these")
    add("--rows", choices=["dev", "test"], default="dev", help="test is for the final run")
    add("--draws", type=int, default=2, help="of the training rows, where the split is not fixed")
    add("--released", type=Path, metavar="SRC", help="an earlier release, to run its fit as well")
    add("--machine", help="names this machine: only runs on the same one are paired")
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
    if not options.table and not options.machine:
        parser.error("pass --machine, such as --machine epyc-1")
    return options


if __name__ == "__main__":
    sys.exit(main())
