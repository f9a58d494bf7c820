"""Each family's speed and memory on the fused CPU path, beside llama.cpp's on the same F16 file.

python -m benchmarks.families --peer llama-batched-bench --dense GGUF --folder DIR [MODEL...]
"""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from benchmarks.families.measure import PROMPT_TOKENS, measure_formwork, measure_peer
from benchmarks.families.shapes import SHAPES, write_gguf


def _ratio(value: float, base: float, digits: int = 2) -> str:
    return f"{value:.{digits}f} / {base:.{digits}f} = {value / base:.2f}x"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(SHAPES), help=f"GGUF files, or {', '.join(SHAPES)}")
    parser.add_argument(
        "--peer", type=Path, required=True, help="llama-batched-bench, built for this machine"
    )
    parser.add_argument("--dense", type=Path, required=True, help="a dense model to compare verifying with")
    parser.add_argument("--folder", type=Path, required=True, help="where to keep the random files (12 GB)")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    arguments = parser.parse_args()

    speeds = [f"{phase}, {count}" for count in PROMPT_TOKENS for phase in ("Prompt", "Decode")]
    columns = ["Model", *speeds, "Verify / dense", "Resident / file, GB"]
    print("Tokens a second, Formwork / llama.cpp, by the number of sequences:\n")
    print("|", " | ".join(columns), "|\n" + "| --- " * len(columns) + "|")
    for model in arguments.models:
        gguf = arguments.folder / f"{model}.gguf" if model in SHAPES else Path(model)
        if model in SHAPES and not gguf.exists():
            arguments.folder.mkdir(parents=True, exist_ok=True)
            write_gguf(SHAPES[model](), gguf)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            figures = process.submit(measure_formwork, gguf, arguments.dense, arguments.threads).result()
        peer = measure_peer(arguments.peer, gguf, arguments.threads)
        cells = [
            _ratio(ours, theirs, digits=1)
            for count in PROMPT_TOKENS
            for ours, theirs in zip(figures.speeds[count], peer[count], strict=True)
        ]
        cells.append(_ratio(figures.verify_cost, figures.dense_verify_cost))
        cells.append(_ratio(figures.resident_bytes / 1e9, gguf.stat().st_size / 1e9))
        print(f"| {gguf.stem} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
