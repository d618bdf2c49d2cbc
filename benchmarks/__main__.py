"""Usage: python -m benchmarks [overheads] [minilm] [bert] [seq2seq] [vit] [resnet]

Prints Markdown tables. Run it with nothing else running.
"""

from __future__ import annotations

import argparse
import os
import platform
from importlib.metadata import version

import torch

from benchmarks import overheads, steps
from benchmarks.workloads import WORKLOADS

SUITES = ["overheads", *WORKLOADS]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; all by default")
    parser.add_argument(
        "--precision", nargs="+", choices=["fp32", "bf16"], default=["fp32", "bf16"]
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
    device = options.device or accelerator or torch.device("cpu")

    cpu = f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()})"
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{device}, {cpu}"
    libraries = [f"{name} {version(name)}" for name in ("torch", "transformers", "timm")]
    allocator = [f"{key}={value}" for key, value in os.environ.items() if key.startswith("MALLOC_")]
    print(", ".join([hardware, f"{torch.get_num_threads()} threads", *libraries, *allocator]))
    for suite in options.suites or SUITES:
        tables = (
            [overheads.table(options.rounds, device)]
            if suite == "overheads"
            else [
                steps.table(suite, precision, options.rounds, options.batch_size, device)
                for precision in options.precision
            ]
        )
        for lines in tables:
            print("", *lines, sep="\n", flush=True)


if __name__ == "__main__":
    main()
