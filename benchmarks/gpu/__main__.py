"""Runs parts of the benchmark in this process. `stages.py` gives each part a process of its own."""

import argparse
import asyncio
import gc
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benchmarks.gpu.figures import Report
from benchmarks.gpu.parts import PARTS
from benchmarks.gpu.workload import FULL, TINY


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description="Measure the GPU path.")
    parser.add_argument("parts", nargs="+", choices=PARTS, metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--report", type=Path, help="add to this file, and leave the verdict to its reader")
    parser.add_argument("--tiny", action="store_true", help="try the benchmark itself, on the stand-in")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU. To try it without one: make gpu ARGS=--tiny")

    with TemporaryDirectory() as folder:
        path = options.report or Path(folder, "figures.jsonl")
        for name in options.parts:
            print(f"\n== {name}", flush=True)
            with (report := Report(path, name)).catching_faults():
                asyncio.run(PARTS[name](TINY if options.tiny else FULL, report))
            gc.collect()
            torch.cuda.empty_cache()
        sys.exit(0 if options.report else Report(path).conclude())


if __name__ == "__main__":
    main()
