"""The real server, on random weights, under `formwork bench`."""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import torch
from transformers import PreTrainedTokenizerFast

from benchmarks.gpu.figures import Figure
from benchmarks.gpu.workload import FULL, TINY, Plan, RandomCheckpoint, invented_tokenizer, random_prompts
from benchmarks.launch import Launched, free_port, running
from formwork.engine.weights.stock import whole_model

FORMWORK = [sys.executable, "-m", "formwork"]


def save_model(plan: Plan, device: torch.device, folder: Path) -> PreTrainedTokenizerFast:
    """The largest that fits."""
    checkpoints = (RandomCheckpoint(plan, name, device) for name in plan.architectures)
    checkpoint, tokenizer = (
        next(each for each in checkpoints if each.fits),
        invented_tokenizer(plan.vocab_size),
    )
    print(f"Saving {checkpoint.name}, with random weights")
    whole_model(checkpoint, device, plan.dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return tokenizer


def measure_server(
    url: str, plan: Plan, tokenizer: PreTrainedTokenizerFast, workload: Path
) -> Iterator[Figure]:
    free: tuple[dict, dict] = ({}, {"max_tokens": plan.steps, "ignore_eos": True})
    for kind, (fields, extra) in {"JSON": ({"schema": plan.schema}, {}), "free": free}.items():
        for clients in plan.batches:
            texts = tokenizer.batch_decode(random_prompts(plan, max(2 * clients, plan.rounds)))
            cases = ({"messages": [{"role": "user", "content": text}], **fields} for text in texts)
            workload.write_text("".join(f"{json.dumps(case)}\n" for case in cases))
            flags = [
                f"--concurrency={clients}",
                f"--extra={json.dumps(extra)}",
                "--temperature=1",
                "--stream",
            ]
            report = json.loads(
                subprocess.check_output([*FORMWORK, "bench", url, workload, *flags, "--json"])
            )
            failures = str(report["failures"] or "")
            yield Figure(
                f"{kind}, {clients} clients: share of valid replies", report["validity"], failures, 1
            )
            detail = f"{report['tokens_per_s']:.0f} tokens a second, {report['tokens_per_pass']:.2f} a pass"
            yield Figure("  replies a second", report["docs_per_s"], detail)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu.server", description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="try the benchmark itself, at a size for the CPU")
    plan, device = (TINY, torch.device("cpu")) if parser.parse_args().tiny else (FULL, torch.device("cuda"))
    with TemporaryDirectory(prefix="formwork-model-") as folder:
        tokenizer = save_model(plan, device, Path(folder))
        torch.cuda.empty_cache()
        port, started, misses = free_port(), time.monotonic(), 0
        flags = [f"--device={device}", f"--max-running={plan.batches[-1]}", f"--port={port}"]
        # On the CPU, these ask for as much of a GPU's way as can run there.
        flags += ["--no-fused", "--sampler=triton"] if device.type == "cpu" else []
        process = psutil.Popen([*FORMWORK, "serve", folder, *flags, "--log-level=warning"])
        with running(Launched(f"http://127.0.0.1:{port}", process)) as server:
            print(Figure("seconds to start", time.monotonic() - started, ""))
            for figure in measure_server(server.url, plan, tokenizer, Path(folder, "workload.jsonl")):
                print(figure, flush=True)
                misses += figure.missed
    if misses:
        sys.exit(f"\n{misses} floors were missed.")


if __name__ == "__main__":
    main()
