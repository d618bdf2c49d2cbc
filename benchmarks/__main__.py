"""Usage: python -m benchmarks [SUITE ...]

Checks the maths and the contract on this machine's accelerator, or on its CPU, and then times
training steps. It prints Markdown tables, and needs no network. Run it with nothing else running.
"""

from __future__ import annotations

import argparse
import os
import platform
import sys
from collections.abc import Iterable
from importlib.metadata import version
from importlib.util import find_spec

import torch

from benchmarks import arms, checks, overheads, steps

SUITES = ["checks", "overheads", *arms.SUITES]


def _parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; all by default")
    parser.add_argument(
        "--precision",
        nargs="+",
        choices=["fp32", "bf16"],
        help="by default fp32, and on an accelerator bf16 too",
    )
    parser.add_argument("--rounds", type=int, default=11, help="times that each arm is timed")
    parser.add_argument("--batch-size", type=int, help="in place of each model's own")
    parser.add_argument("--device", type=torch.device, help="by default, an accelerator if any")
    options = parser.parse_args(arguments)
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"no suite {min(unknown)!r}; choose from {', '.join(SUITES)}")
    if options.rounds < 2:
        parser.error("a spread needs --rounds 2 or more")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    options.device = options.device or accelerator or torch.device("cpu")
    options.precision = options.precision or ["fp32", "bf16"][: 1 + (options.device.type != "cpu")]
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
        print("", *lines, sep="\n", flush=True)
    except RuntimeError as error:  # such as too little memory
        print(f"\n### {title}\n\nFAILED: {error}", flush=True)
        return False
    return True


def main(arguments: list[str] | None = None) -> int:
    """Return 1 if a check or a table failed, and else 0."""
    options = _parse(arguments)
    device, passed = options.device, []
    print(_describe(device))
    for suite in options.suites or SUITES:
        if suite in arms.NEED_TIMM and not find_spec("timm"):
            print(f"\n### {suite}\n\nLeft out, as it needs timm.")
        elif suite == "checks":
            failures = checks.run(device)
            passed += [_show(suite, checks.table(failures)), not any(failures.values())]
        elif suite == "overheads":
            passed.append(_show(suite, overheads.table(options.rounds, device)))
        else:
            for precision in options.precision:
                lines = steps.table(suite, precision, options.rounds, options.batch_size, device)
                passed.append(_show(f"{suite}, {precision}", lines))
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
