"""Usage: python -m scripts.sweep [NAME ...] [--cache FILE]

With no name, it tries every architecture and writes docs/models.md.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers

from scripts.sweep import checks, page, zoo


def examine(name: str) -> dict[str, Any]:
    row: dict[str, Any] = {"name": name, "task": zoo.task_of(name)}
    try:
        subject = zoo.build(name)
    except Exception as error:
        return row | {"unbuilt": f"{type(error).__name__}: {error}"[:200]}
    try:
        trial = checks.Trial(subject)
    except Exception as error:
        failure = ("broken", f"{type(error).__name__}: {error}"[:140])
        return row | {"transformer": True, "layers": 0} | dict.fromkeys(checks.CHECKS, failure)
    row |= {"transformer": trial.is_transformer, "layers": len(trial.layers)}
    return row | {method: checks.verdict(check, trial) for method, check in checks.CHECKS.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="such as transformers/bert or timm/resnet18")
    parser.add_argument("--cache", type=Path, help="keeps finished rows, so that a run resumes")
    options = parser.parse_args()
    torch.set_num_threads(1)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    examine("transformers/bert")  # so that no process has to repeat the imports that this makes
    cached = options.cache and options.cache.exists()
    rows = json.loads(options.cache.read_text()) if cached else {}
    for name in options.names or [name for name in zoo.names() if name not in rows]:
        # A process for each, so that one that hangs or dies takes no other with it.
        with multiprocessing.get_context("fork").Pool(1) as pool:
            try:
                rows[name] = pool.apply_async(examine, (name,)).get(timeout=300)
            except multiprocessing.TimeoutError:
                rows[name] = {"name": name, "task": zoo.task_of(name), "unbuilt": "timed out"}
        print(json.dumps(rows[name]), flush=True)
        if options.cache:
            options.cache.write_text(json.dumps(rows))
    if not options.names:
        target = Path(__file__).parents[2] / "docs" / "models.md"
        target.write_text(page.render([rows[name] for name in zoo.names()]))


if __name__ == "__main__":
    main()
