"""How far each CPU path's next-token distributions are from transformers' own in fp32.

python -m benchmarks.precision [--model MODEL]
python -m benchmarks.precision --model FILE.gguf --peer path/to/llama-server

The text is prose and code from Python's documentation, which comes with the interpreter. The peer tells
only its likeliest tokens at each place that it samples. So beside it, the text is its own continuation
of that documentation, and all other tokens count as one, for both servers.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import httpx
import torch
from torch import Tensor

from benchmarks.launch import MODEL
from benchmarks.llama_cpp import launch_peer
from benchmarks.passes import VARIANTS
from formwork.engine.loading import build_runner
from formwork.engine.options import EngineOptions
from formwork.engine.protocols import Runner, Segment
from formwork.engine.weights.checkpoint import Checkpoint, open_checkpoint
from formwork.engine.weights.modules import streamed_model

TOPICS = ("assignment", "exceptions", "formatstrings", "import")
TOKENS = 256
PEER_PROMPT, PEER_TOKENS, PEER_CANDIDATES = 32, 64, 40
HEADER = "| Path | Mean KL divergence, nats | Same top token |\n| --- | --- | --- |"


@torch.no_grad()
def exact_logits(checkpoint: Checkpoint, texts: list[list[int]]) -> Tensor:
    return streamed_model(checkpoint)(torch.tensor(texts), use_cache=False).logits


def runner_logits(runner: Runner, texts: list[list[int]]) -> Tensor:
    blocks, rows = list(range(runner.info.block_count)), list(range(len(texts[0])))
    return torch.stack(
        [runner.logits(runner.forward([Segment(tokens, 0, blocks, rows)]), None).clone() for tokens in texts]
    )


def report(name: str, actual: Tensor, expected: Tensor) -> None:
    divergence = (torch.xlogy(expected, expected) - torch.xlogy(expected, actual)).sum(-1).mean()
    agreement = (actual.argmax(-1) == expected.argmax(-1)).float().mean()
    print(f"| {name} | {divergence:.1e} | {agreement:.1%} |", flush=True)


def compare_paths(checkpoint: Checkpoint, options: EngineOptions, texts: list[list[int]]) -> None:
    expected = exact_logits(checkpoint, texts).double().softmax(-1)
    for name, variant in VARIANTS.items():
        runner = build_runner(checkpoint, options.model_copy(update=variant.settings))
        report(name, runner_logits(runner, texts).double().softmax(-1), expected)


def compare_with_peer(
    peer: Path, checkpoint: Checkpoint, options: EngineOptions, texts: list[list[int]]
) -> None:
    prompts = [tokens[:PEER_PROMPT] for tokens in texts]
    body = {
        "n_predict": PEER_TOKENS,
        "n_probs": PEER_CANDIDATES,
        "seed": 0,
        "temperature": 1,
        "ignore_eos": True,
    }
    with launch_peer(peer, Path(options.model), "plain", 1, torch.get_num_threads()) as server:
        replies = [
            httpx.post(f"{server.url}/completion", json=body | {"prompt": prompt}, timeout=600)
            .raise_for_status()
            .json()["completion_probabilities"]
            for prompt in prompts
        ]
    texts = [
        prompt + [step["id"] for step in reply[:-1]] for prompt, reply in zip(prompts, replies, strict=True)
    ]

    def candidates(field: str) -> Tensor:
        return torch.tensor(
            [[[top[field] for top in step["top_logprobs"]] for step in reply] for reply in replies]
        )

    def with_rest(probabilities: Tensor) -> Tensor:
        return torch.cat([probabilities, (1 - probabilities.sum(-1, keepdim=True)).clamp(min=1e-6)], -1)

    def of_candidates(logits: Tensor) -> Tensor:
        return with_rest(logits[:, PEER_PROMPT - 1 :].double().softmax(-1).gather(-1, candidates("id")))

    expected = of_candidates(exact_logits(checkpoint, texts))
    report("Formwork", of_candidates(runner_logits(build_runner(checkpoint, options), texts)), expected)
    report("llama.cpp", with_rest(candidates("logprob").double().exp()), expected)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--peer", type=Path, help="llama-server, to compare with on the same GGUF file")
    arguments = parser.parse_args()
    options = EngineOptions(model=arguments.model, device="cpu", kv_cache_tokens=TOKENS, step_tokens=TOKENS)
    checkpoint = open_checkpoint(options)
    texts = [checkpoint.tokenizer.encode(" ".join(topics[topic].split()))[:TOKENS] for topic in TOPICS]
    print(HEADER)
    if arguments.peer:
        compare_with_peer(arguments.peer, checkpoint, options, texts)
    else:
        compare_paths(checkpoint, options, texts)


if __name__ == "__main__":
    main()
