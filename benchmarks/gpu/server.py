"""Runs `formwork bench` against a real server with default settings and random weights."""

import json
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import torch

from benchmarks.gpu.figures import Figure, Report
from benchmarks.gpu.workload import CARD, Plan, invented_tokenizer, largest_that_fits, random_prompts
from benchmarks.launch import Launched, free_port, running
from formwork.engine.weights.modules import whole_model

FORMWORK = [sys.executable, "-m", "formwork"]


async def measure_server(plan: Plan, report: Report) -> None:
    with TemporaryDirectory(prefix="formwork-model-") as folder:
        checkpoint = largest_that_fits(plan)
        whole_model(checkpoint, CARD, plan.dtype).save_pretrained(folder)
        checkpoint.tokenizer.save_pretrained(folder)
        torch.cuda.empty_cache()
        port, started = free_port(), time.monotonic()
        process = psutil.Popen([*FORMWORK, "serve", folder, f"--port={port}", "--log-level=warning"])
        with running(Launched(f"http://127.0.0.1:{port}", process)) as server:
            report.add(Figure("seconds to start", time.monotonic() - started, checkpoint.name))
            for kind in ("JSON", "free"):
                for clients in plan.batches:
                    with report.catching_faults():
                        report.add(_measure(server.url, plan, kind, clients, Path(folder, "workload.jsonl")))


def _measure(url: str, plan: Plan, kind: str, clients: int, workload: Path) -> Figure:
    fields = {"schema": plan.schema} if kind == "JSON" else {}
    extra = {} if fields else {"max_tokens": plan.steps, "ignore_eos": True}
    prompts = random_prompts(plan, max(2 * clients, plan.rounds), plan.prompt_tokens)
    texts = invented_tokenizer(plan.vocab_size).batch_decode(prompts)
    cases = ({"messages": [{"role": "user", "content": text}], **fields} for text in texts)
    workload.write_text("".join(f"{json.dumps(case)}\n" for case in cases))
    flags = [f"--concurrency={clients}", f"--extra={json.dumps(extra)}", "--temperature=1", "--stream"]
    found = json.loads(subprocess.check_output([*FORMWORK, "bench", url, workload, *flags, "--json"]))
    if found["validity"] < 1:
        raise RuntimeError(f"Not every {kind} reply to {clients} clients is valid: {found['failures']}")
    detail = f"{found['tokens_per_s']:.0f} tokens a second, {found['tokens_per_pass']:.2f} a pass"
    return Figure(f"{kind} replies a second, {clients} clients", found["docs_per_s"], detail)
