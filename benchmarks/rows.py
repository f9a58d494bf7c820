"""The rows and passes that replies take, on a replay of a model's replies with a modelled cost.

Drafts never change a reply, so the model runs only once: its greedy replies are kept in `--replies`. The real
scheduler, grammar and drafter then run over a runner that looks each token up. Behind a wrong guess that has
no answer, where a model's would be of some use to later drafts.
"""

import asyncio
import json
import random
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Annotated, Any, NamedTuple
from unittest.mock import patch

import numpy as np
import typer
from tokenizers import Tokenizer

from formwork.engine.engine import Engine
from formwork.engine.events import Delta
from formwork.engine.options import DEFAULT_MODEL, EngineOptions
from formwork.engine.protocols import NO_LEGAL_TOKEN, RunnerInfo, Sample, Segment
from formwork.engine.request import Request, SamplingParams
from formwork.engine.speculative.drafter import Drafter
from formwork.grammar.constraints import JsonSchema
from formwork.grammar.vocabulary import Vocabulary
from formwork.server.bench.workload import load_workload

BLOCK_SIZE, BLOCKS, STEP_TOKENS, MAX_TOKENS = 16, 4096, 256, 256
NOISE = 0.1
"""The deviation of the log of the times that the cost model is shown."""
HEADER = (
    "| Workload | Clients | Tokens a reply | Passes | Rows a token | Prompt, ms | Reply, ms "
    "| Reply / floor |\n" + "|---" * 8 + "|"
)


class Costs(NamedTuple):
    """The modelled costs of a pass, in milliseconds."""

    memory: float
    fixed: float
    row: float
    logits: float

    def of(self, tokens: int, logit_rows: int) -> float:
        return max(self.memory, self.fixed + self.row * tokens + self.logits * logit_rows)


class Recording(NamedTuple):
    prompt: list[int]
    schema: str | None
    source: str
    reply: list[int]

    def request(self) -> Request:
        constraint = JsonSchema(self.schema, strict=True) if self.schema else None
        greedy = SamplingParams(temperature=0)
        return Request(self.prompt, greedy, constraint, max_tokens=MAX_TOKENS, source=self.source)


@dataclass
class Count:
    passes: int = 0
    rows: int = 0
    prompt_rows: int = 0
    tokens: int = 0
    milliseconds: float = 0


class Replay:
    """A runner and a sampler in one. A row's hidden state is the token that the recording has there."""

    sampled = None

    def __init__(self, vocabulary: Vocabulary, costs: Costs) -> None:
        self.info = RunnerInfo("replay", vocabulary.size, 8192, BLOCK_SIZE, BLOCKS, STEP_TOKENS, STEP_TOKENS)
        self.count = Count()
        self.running: list[Recording] = []
        self.last_milliseconds = 0.0
        self._vocabulary = vocabulary
        self._costs = costs
        self._token_of = {piece: token for token, piece in enumerate(vocabulary.pieces)}
        self._cache = np.zeros((BLOCKS, BLOCK_SIZE), np.int32)

    def forward(self, segments: Sequence[Segment]) -> list[int]:
        for segment in segments:
            for position, token in enumerate(segment.tokens, segment.start):
                self._cache[segment.blocks[position // BLOCK_SIZE], position % BLOCK_SIZE] = token
        chosen = []
        for segment in segments:
            context = self._cache[segment.blocks].ravel()[: segment.end].tolist()
            each = next(r for r in self.running if r.prompt[: segment.end] == context[: len(r.prompt)])
            self.count.prompt_rows += max(min(len(each.prompt), segment.end) - segment.start, 0)
            ends = (segment.start + offset + 1 for offset in segment.logit_offsets)
            chosen += [self._next(each.reply, context[len(each.prompt) : end]) for end in ends]
        rows = sum(len(segment.tokens) for segment in segments)
        self.last_milliseconds = self._costs.of(rows, len(chosen))
        self.count.passes += 1
        self.count.rows += rows
        self.count.milliseconds += self.last_milliseconds
        return chosen

    def logits(self, hidden: list[int], masks: object) -> list[int]:
        return hidden

    def mask_buffer(self, rows: int) -> Any:
        return np.empty((rows, self._vocabulary.mask_words), np.int32)

    def sample(self, logits: list[int], rows: object, masks: object) -> Callable[[], list[Sample]]:
        return lambda: list(map(Sample, logits))

    def _next(self, reply: list[int], written: list[int]) -> int:
        if reply[: len(written)] == written:
            return reply[len(written)] if len(written) < len(reply) else self._vocabulary.stop_tokens[0]
        # A forced run may spell a repaired value in other tokens.
        whole, text = map(self._vocabulary.text_of, (reply, written))
        if not whole.startswith(text) or whole == text:
            return NO_LEGAL_TOKEN
        ends = list(accumulate(len(self._vocabulary.pieces[token]) for token in reply))
        rest = whole[len(text) : ends[bisect_right(ends, len(text))]]
        return self._token_of.get(rest) or self._token_of[rest[:1]]


async def reply_to(engine: Any, request: Request) -> list[int]:
    events = [event async for event in await engine.submit(request)]
    return [token.id for event in events if isinstance(event, Delta) for token in event.tokens]


async def replay(recordings: list[Recording], vocabulary: Vocabulary, clients: int, costs: Costs) -> Count:
    """Replays recorded replies on an engine that has seen no request, as in `benchmarks.peer`."""
    runner: Any = Replay(vocabulary, costs)
    no_tokenizer: Any = None
    engine = Engine(runner, lambda: runner, no_tokenizer, vocabulary, EngineOptions())
    pending, noise, observe = iter(recordings), random.Random(0), Drafter.observe

    async def client() -> None:
        for each in pending:
            runner.running.append(each)
            tokens = await reply_to(engine, each.request())
            if vocabulary.text_of(tokens) != vocabulary.text_of(each.reply):
                raise SystemExit(f"The engine did not give this reply: {vocabulary.text_of(each.reply)!r}")
            runner.count.tokens += len(tokens)
            runner.running.remove(each)

    def observe_modelled(drafter: Drafter, batch: Any, _: float, __: float, overlap: Any) -> None:
        observe(drafter, batch, runner.last_milliseconds / 1000 * noise.lognormvariate(0, NOISE), 0, overlap)

    with patch.object(Drafter, "observe", observe_modelled):
        async with engine:
            # Otherwise the first requests would start at times that differ between runs.
            for constraint in filter(None, {each.request().constraint for each in recordings}):
                await engine.compiler.compile(constraint)
            await asyncio.gather(*(client() for _ in range(clients)))
    count: Count = runner.count
    return count


async def record(model: str, workloads: list[Path], count: int, folder: Path) -> None:
    from benchmarks.in_process import service_for
    from formwork.server.service import CHAT

    folder.mkdir(parents=True, exist_ok=True)
    async with service_for(model) as service:
        vocabulary = service.engine.vocabulary
        saved = [vocabulary.tokenizer.to_str(), vocabulary.size, vocabulary.stop_tokens]
        (folder / "vocabulary.json").write_text(json.dumps(saved))
        for path in workloads:
            recordings = []
            for case in load_workload(path)[:count]:
                body = json.dumps({"model": model, "messages": case.messages}).encode()
                prompt, schema = await service.prompt_tokens(CHAT, body), case.json_schema
                text = None if schema is None else json.dumps(schema)
                each = Recording(prompt, text, case.messages[-1]["content"], [])
                recordings.append(each._replace(reply=await reply_to(service.engine, each.request())))
            (folder / f"{path.stem}.json").write_text(json.dumps(recordings))


def table_row(name: str, clients: int, replies: int, count: Count, costs: Costs) -> str:
    """Formats a row of the results table. A reply's floor is one row for each of its tokens."""
    prompts = costs.row * count.prompt_rows
    rest, rows = count.milliseconds - prompts, count.rows - count.prompt_rows
    cells = (
        f"`{name}` | {clients} | {count.tokens / replies:.0f} | {count.passes / replies:.1f}",
        f"{rows / count.tokens:.2f} | {prompts / replies:.0f} | {rest / replies:.0f}",
        f"{rest / (costs.row * count.tokens):.2f}",
    )
    return f"| {' | '.join(cells)} |"


def main(
    workloads: Annotated[list[Path], typer.Argument(help="Files as for `formwork bench`.")],
    replies: Annotated[Path, typer.Option(help="A folder for one model's recorded replies.")],
    model: Annotated[str, typer.Option(help="It runs the workloads that are not recorded.")] = DEFAULT_MODEL,
    count: Annotated[int, typer.Option(help="Use only this many requests of a workload.")] = 16,
    clients: Annotated[list[int], typer.Option()] = [1, 8],  # noqa: B006
    costs: Annotated[
        tuple[float, float, float, float],
        typer.Option(help="Milliseconds to read the weights; and for a pass, a row, and a row's logits."),
    ] = (43, 24, 5, 0.4),
) -> None:
    if missing := [path for path in workloads if not (replies / f"{path.stem}.json").exists()]:
        asyncio.run(record(model, missing, count, replies))
    tokenizer, size, stop_tokens = json.loads((replies / "vocabulary.json").read_text())
    vocabulary = Vocabulary(Tokenizer.from_str(tokenizer), size, stop_tokens)
    print(HEADER)
    for concurrency in clients:
        for path in workloads:
            recorded = json.loads((replies / f"{path.stem}.json").read_text())[:count]
            counted = asyncio.run(
                replay(list(map(Recording._make, recorded)), vocabulary, concurrency, Costs(*costs))
            )
            print(table_row(path.stem, concurrency, len(recorded), counted, Costs(*costs)), flush=True)


if __name__ == "__main__":
    typer.run(main)
