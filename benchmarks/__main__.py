"""Usage: python -m benchmarks [SUITE ...]

Checks the maths and the contract on this machine's accelerator, or on its CPU, and then times
training steps. It prints Markdown tables, and needs no network. Run it with nothing else running.
"""

from __future__ import annotations

import argparse
import math
import os
import platform
import sys
import time
from collections.abc import Iterable
from importlib.metadata import version
from importlib.util import find_spec

import torch

from benchmarks import arms, checks, graphs, host, overheads, steps

SUITES = ["checks", "overheads", "host", *arms.SUITES, *graphs.SUITES]
_MINUTES_ON_AN_ACCELERATOR = 10


def _parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "suites", nargs="*", help=f"any of {', '.join(SUITES)}; by default all that suit the device"
    )
    parser.add_argument(
        "--precision",
        nargs="+",
        choices=["fp32", "bf16"],
        help="by default fp32, and on an accelerator bf16 too",
    )
    parser.add_argument("--rounds", type=int, default=11, help="times that each arm is timed")
    parser.add_argument("--batch-size", type=int, help="in place of each model's own")
    parser.add_argument("--device", type=torch.device, help="by default, an accelerator if any")
    parser.add_argument(
        "--minutes",
        type=float,
        help="leave out compiling that would end later; 10 on an accelerator",
    )
    options = parser.parse_args(arguments)
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"no suite {min(unknown)!r}; choose from {', '.join(SUITES)}")
    if options.rounds < 2:
        parser.error("a spread needs --rounds 2 or more")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    options.device = options.device or accelerator or torch.device("cpu")
    options.precision = options.precision or ["fp32", "bf16"][: 1 + (options.device.type != "cpu")]
    is_cpu = options.device.type == "cpu"
    options.minutes = options.minutes or (math.inf if is_cpu else _MINUTES_ON_AN_ACCELERATOR)
    left_out = ["papers"] if is_cpu else ["host", "compiled"]
    options.suites = options.suites or [suite for suite in SUITES if suite not in left_out]
    return options


def _describe(device: torch.device) -> str:
    cpu = f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()})"
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{device}, {cpu}"
    names = filter(find_spec, ("torch", "transformers", "timm"))
    libraries = [f"{name} {version(name)}" for name in names]
    allocator = [f"{key}={value}" for key, value in os.environ.items() if key.startswith("MALLOC_")]
    return ", ".join([hardware, f"{torch.get_num_threads()} threads", *libraries, *allocator])


def _show(title: str, lines: Iterable[str]) -> bool:
    """Print a table, or why it could not be made, so that the other tables still are."""
    try:
        text = "\n".join(lines)
    except RuntimeError as error:  # such as too little memory
        text = f"### {title}\n\nFAILED: {error}"
    print(f"\n{text}", flush=True)
    return "FAILED" not in text


def main(arguments: list[str] | None = None) -> int:
    """Return 1 if a check or a table failed, and else 0."""
    options = _parse(arguments)
    device, passed = options.device, []
    print(_describe(device))
    deadline = graphs.Deadline(time.monotonic() + 60 * options.minutes)
    for suite in options.suites:
        if suite in arms.NEED_TIMM and not find_spec("timm"):
            print(f"\n### {suite}\n\nLeft out, as it needs timm.")
        elif suite == "checks":
            failures = checks.run(device)
            passed += [_show(suite, checks.table(failures)), not any(failures.values())]
        elif suite == "overheads":
            passed.append(_show(suite, overheads.table(options.rounds, device)))
        elif suite == "host":
            passed.append(_show(suite, host.table(options.rounds)))
        elif suite in graphs.SUITES:
            sizes = options.precision[-1], options.rounds, options.batch_size, device, deadline
            for name, specs in graphs.SUITES[suite].items():
                passed.append(_show(name, graphs.table(name, specs, *sizes)))
        else:
            for precision in options.precision:
                lines = steps.table(suite, precision, options.rounds, options.batch_size, device)
                passed.append(_show(f"{suite}, {precision}", lines))
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
