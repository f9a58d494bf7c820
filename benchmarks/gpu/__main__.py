import argparse
import asyncio
import gc
import math
import sys
from collections.abc import AsyncIterator
from functools import partial

import torch
import triton
from transformers import PreTrainedTokenizerFast

from benchmarks.gpu.baseline import baseline_documents_a_second
from benchmarks.gpu.figures import Figure
from benchmarks.gpu.sampling import measure_sampling
from benchmarks.gpu.steps import measure_steps, measure_throughput
from benchmarks.gpu.timing import bytes_a_second
from benchmarks.gpu.workload import FULL, TINY, Plan, RandomCheckpoint, invented_tokenizer
from formwork.engine.engine import Engine
from formwork.engine.gpu.runner import TritonRunner
from formwork.engine.gpu.support import triton_obstacle
from formwork.engine.loading import build_runner
from formwork.engine.models.decoder import PagedDecoder
from formwork.engine.options import EngineOptions
from formwork.engine.sampling import create_sampler
from formwork.engine.weights.stock import whole_model
from formwork.grammar.vocabulary import Vocabulary


async def measure_model(
    plan: Plan, checkpoint: RandomCheckpoint, tokenizer: PreTrainedTokenizerFast, device: torch.device
) -> AsyncIterator[Figure]:
    if not checkpoint.fits:
        yield Figure("steps", math.nan, "not measured: the model does not fit this card")
        return
    memory_speed = bytes_a_second(device)
    yield Figure("the device's memory, terabytes a second", memory_speed / 1e12, "")
    stock = partial(whole_model, checkpoint, device, plan.dtype)
    baseline = baseline_documents_a_second(stock(), tokenizer, plan, plan.batches[1])
    _free_memory()

    options = EngineOptions(device=str(device), max_running=plan.batches[-1])
    on_gpu = device.type == "cuda"
    runner = build_runner(checkpoint, options) if on_gpu else TritonRunner(PagedDecoder(stock()), options)
    print(runner.info.description)
    vocabulary = Vocabulary(tokenizer.backend_tokenizer, plan.vocab_size, [tokenizer.eos_token_id])
    sampler = partial(create_sampler, "triton", device, plan.vocab_size)
    async with Engine(runner, sampler, tokenizer, vocabulary, options) as engine:
        gc.freeze()  # As the server does once it has loaded.
        async for figure in measure_steps(engine, plan, checkpoint, memory_speed):
            yield figure
        async for figure in measure_throughput(engine, plan, baseline, on_gpu):
            yield figure
        gc.unfreeze()


async def count_misses(plan: Plan, device: torch.device) -> int:
    """Prints each figure as it comes, so that a run which is cut short still tells something."""
    misses = 0
    print(f"\nSampler: a vocabulary of {plan.vocab_size}, {plan.dtype}")
    for figure in measure_sampling(plan, device):
        print(figure, flush=True)
        misses += figure.missed
    tokenizer = invented_tokenizer(plan.vocab_size)
    for name in plan.architectures:
        print(f"\n{name}", flush=True)
        _free_memory()
        async for figure in measure_model(plan, RandomCheckpoint(plan, name, device), tokenizer, device):
            print(figure, flush=True)
            misses += figure.missed
    return misses


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description="Check the GPU path's floors.")
    parser.add_argument("--tiny", action="store_true", help="try the benchmark itself, at a size for the CPU")
    tiny = parser.parse_args().tiny
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if triton_obstacle(device) or (device.type == "cpu" and not tiny):
        parser.error("this needs a GPU that Triton supports. To try it, use TRITON_INTERPRET=1 with --tiny")

    name = torch.cuda.get_device_name() if device.type == "cuda" else "CPU, under Triton's interpreter"
    print(f"{name}; torch {torch.__version__}, Triton {triton.__version__}")
    misses = asyncio.run(count_misses(TINY if tiny else FULL, device))
    if tiny:
        print("\nAt this size the figures say nothing of a GPU.")
    elif misses:
        sys.exit(f"\n{misses} floors were missed.")


if __name__ == "__main__":
    main()
