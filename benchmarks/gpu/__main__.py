import argparse
import asyncio
import gc
import sys
from collections.abc import AsyncIterator
from functools import partial

import torch
import triton
from transformers import PreTrainedTokenizerFast

from benchmarks.gpu.baseline import baseline_documents_a_second
from benchmarks.gpu.figures import Figure
from benchmarks.gpu.sampling import measure_sampling
from benchmarks.gpu.serving import measure_serving
from benchmarks.gpu.workload import FULL, TINY, Plan, invented_tokenizer, random_model
from formwork.engine.engine import Engine
from formwork.engine.gpu.build import build_cuda_runner
from formwork.engine.gpu.runner import TritonRunner
from formwork.engine.gpu.support import triton_obstacle
from formwork.engine.models.decoder import PagedDecoder
from formwork.engine.models.parity import Reference
from formwork.engine.options import EngineOptions
from formwork.engine.sampling import create_sampler
from formwork.grammar.vocabulary import Vocabulary


async def measure_model(
    plan: Plan, architecture: str, tokenizer: PreTrainedTokenizerFast, device: torch.device
) -> AsyncIterator[Figure]:
    model = random_model(plan, architecture, device)
    baseline = baseline_documents_a_second(model, tokenizer, plan, plan.batches[1])
    reference = Reference(model)
    options = EngineOptions(max_running=plan.batches[-1])
    runner = (build_cuda_runner if device.type == "cuda" else TritonRunner)(PagedDecoder(model), options)
    print(f"\n{architecture}: {runner.info.description}")
    yield Figure(
        "logits' error against transformers'", reference.error(runner), "", at_most=reference.tolerance
    )

    vocabulary = Vocabulary(tokenizer.backend_tokenizer, plan.vocab_size, [tokenizer.eos_token_id])
    sampler = partial(create_sampler, "triton", device, plan.vocab_size)
    async with Engine(runner, sampler, tokenizer, vocabulary, options) as engine:
        async for figure in measure_serving(engine, plan, baseline, device.type == "cuda"):
            yield figure


async def count_misses(plan: Plan, device: torch.device) -> int:
    """Prints each figure as it comes, so that a run which is cut short still tells something."""
    misses = 0
    print(f"\nSampler: a vocabulary of {plan.vocab_size}, {plan.dtype}")
    for figure in measure_sampling(plan, device):
        print(figure, flush=True)
        misses += figure.missed
    tokenizer = invented_tokenizer(plan.vocab_size)
    gc.freeze()  # As the server does once it has loaded.
    for architecture in plan.architectures:
        async for figure in measure_model(plan, architecture, tokenizer, device):
            print(figure, flush=True)
            misses += figure.missed
        gc.collect()
        torch.cuda.empty_cache()
    gc.unfreeze()  # Or Triton's bindings report leaks at exit.
    return misses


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
