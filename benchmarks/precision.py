"""How far each CPU path's next-token distributions are from transformers' own in fp32.

python -m benchmarks.precision [--model MODEL]

The text is prose and code from Python's documentation, which comes with the interpreter.
"""

import argparse
import copy
from pydoc_data.topics import topics

import torch
from torch import Tensor
from transformers import AutoTokenizer, PreTrainedModel

from benchmarks.passes import MODEL, VARIANTS
from formwork.engine.models.build import build_runner
from formwork.engine.models.loading import load_model
from formwork.engine.options import EngineOptions
from formwork.engine.protocols import Runner, Segment

TOPICS = ("assignment", "exceptions", "formatstrings", "import")
TOKENS = 256


@torch.no_grad()
def stock_logits(model: PreTrainedModel, texts: list[list[int]]) -> Tensor:
    return torch.cat([model(torch.tensor([tokens]), use_cache=False).logits[0].float() for tokens in texts])


def runner_logits(runner: Runner, texts: list[list[int]]) -> Tensor:
    blocks, rows = list(range(runner.info.block_count)), list(range(TOKENS))
    return torch.cat(
        [runner.logits(runner.forward([Segment(tokens, 0, blocks, rows)]), None).clone() for tokens in texts]
    )


def report(name: str, logits: Tensor, expected: Tensor) -> None:
    actual, expected = logits.double().log_softmax(-1), expected.double().log_softmax(-1)
    divergence = (expected.exp() * (expected - actual)).sum(-1).mean()
    agreement = (actual.argmax(-1) == expected.argmax(-1)).float().mean()
    print(f"| {name} | {divergence:.1e} | {agreement:.1%} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    options = EngineOptions(
        model=parser.parse_args().model, device="cpu", kv_cache_tokens=TOKENS, step_tokens=TOKENS
    )
    model = load_model(options, lambda _: None)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    texts = [tokenizer.encode(" ".join(topics[topic].split()))[:TOKENS] for topic in TOPICS]
    expected = stock_logits(copy.deepcopy(model).float(), texts)

    print("| Path | Mean KL divergence, nats | Same top token |\n| --- | --- | --- |")
    for name, variant in VARIANTS.items():
        runner = build_runner(copy.deepcopy(model), options.model_copy(update=variant.settings))
        report(name, runner_logits(runner, texts), expected)


if __name__ == "__main__":
    main()
