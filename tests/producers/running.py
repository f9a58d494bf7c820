"""Runs a producer, in a process of its own, on tiny models with random weights."""

import json
import os
import subprocess
import sys
from pathlib import Path

import torch

from tests.producers.install import llama_cpp, packages

SCRIPTS = Path(__file__).with_name("scripts")


def run_producer(producer: str, jobs: list[dict]) -> None:
    """Runs a producer's jobs in one process, since it takes seconds to import. See scripts/jobs.py."""
    folders = [llama_cpp(), llama_cpp() / "gguf-py"] if producer == "llama_cpp" else [packages()]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, folders)),
        "CUDA_VISIBLE_DEVICES": "",
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, SCRIPTS / f"with_{producer}.py"]
    text, folder = json.dumps(jobs, default=str), Path(jobs[0]["output"]).parent
    done = subprocess.run(command, input=text, text=True, env=environment, cwd=folder, capture_output=True)
    if done.returncode:
        raise RuntimeError(f"{producer} ended with status {done.returncode}:\n{done.stderr[-4000:]}")


def finished(output: Path) -> Path:
    """The folder of a job, or the error with which the job failed."""
    if (failure := output / "failure.txt").exists():
        raise RuntimeError(f"The producer failed:\n{failure.read_text()}")
    return output


def producers_logits(output: Path) -> torch.Tensor:
    return torch.load(finished(output) / "logits.pt")
