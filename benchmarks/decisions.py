"""How often /v1/systemone is right on each kind of question, for each weight of the prior correction.

python -m benchmarks.decisions FOLDER [--model MODEL] [--rows N] [--skip N]

FOLDER has banking77.jsonl, snips.jsonl and nlupp.jsonl, in the format of `formwork bench`. The questions
are made from their labels. Nothing here is timed.
"""

import asyncio
import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

import typer

from benchmarks.in_process import service_for
from formwork.engine.events import Finish
from formwork.engine.options import DEFAULT_MODEL
from formwork.grammar.readings.numbers import read_number
from formwork.server.api.decisions.answers import Decision, OptionLogprobs, option_probabilities
from formwork.server.api.decisions.body import DecisionBody
from formwork.server.bench.workload import Case, load_workload
from formwork.server.service import Service
from formwork.server.submission import Submission

WEIGHTS = (0, 0.25, 0.5, 0.75, 1)
OPTIONS = 5
DAY_PARTS = ["In the morning", "In the afternoon", "In the evening"]
PARTY_SIZES = ["Three people or fewer", "Four to seven people", "Eight people or more"]
SLOTS = {"timeRange": "a day or a time", "cuisine": "a style of cooking", "city": "a city or a town"}
NUMERALS = "one two three four five six seven eight nine ten".split()  # noqa: SIM905


class Example(NamedTuple):
    state: str
    question: dict[str, Any]
    label: str
    """The option that is the right answer to the example's question."""


def text_of(case: Case) -> str:
    return case.messages[-1]["content"]


def intents(cases: list[Case]) -> Iterator[Example]:
    labels, draw = sorted({case.expected["intent"] for case in cases}), random.Random(0)
    for case in cases:
        label = case.expected["intent"]
        options = [label, *draw.sample([each for each in labels if each != label], OPTIONS - 1)]
        asked = {"instructions": "What does the customer want?", "criteria": dict.fromkeys(options)}
        yield Example(text_of(case), {"type": "choice", **asked}, label)


def is_intent(cases: list[Case]) -> Iterator[Example]:
    labels, draw = sorted({case.expected["intent"] for case in cases}), random.Random(0)
    for index, case in enumerate(cases):
        label = case.expected["intent"]
        topic = label if index % 2 else draw.choice([each for each in labels if each != label])
        asked = f'Is the topic of this message "{topic.replace("_", " ")}"?'
        yield Example(text_of(case), {"type": "noul", "instructions": asked}, "yes" if index % 2 else "no")


def has_slot(cases: list[Case]) -> Iterator[Example]:
    def examples() -> Iterator[Example]:
        for index, case in enumerate(cases):
            slot, meaning = list(SLOTS.items())[index % len(SLOTS)]
            question = {"type": "noul", "instructions": f"Does the request mention {meaning}?"}
            yield Example(text_of(case), question, "no" if case.expected[slot] is None else "yes")

    return in_turn(examples())


def party_sizes(cases: list[Case]) -> Iterator[Example]:
    def examples() -> Iterator[Example]:
        question = {"type": "score", "instructions": "How large is the party?", "criteria": PARTY_SIZES}
        for case in cases:
            written = (case.expected["party_size_number"] or "").lower()
            for size in [NUMERALS.index(written) + 1] if written in NUMERALS else read_number(written):
                yield Example(text_of(case), question, PARTY_SIZES[(size > 3) + (size > 7)])

    return in_turn(examples())


def day_parts(cases: list[Case]) -> Iterator[Example]:
    question = {"type": "score", "instructions": "How late in the day is it for?", "criteria": DAY_PARTS}
    times = ((case, time) for case in cases if (time := case.expected.get("time")))
    return in_turn(
        Example(text_of(case), question, DAY_PARTS[(time >= "12") + (time >= "18")]) for case, time in times
    )


def in_turn(examples: Iterable[Example]) -> Iterator[Example]:
    """Yields examples with one of each label in turn, so that a bias towards any option can't gain."""
    by_label = defaultdict(list)
    for example in examples:
        by_label[example.label].append(example)
    return (example for turn in zip(*by_label.values(), strict=False) for example in turn)


TASKS: list[tuple[str, str, Callable[[list[Case]], Iterator[Example]]]] = [
    ("One of five intents", "banking77", intents),
    ("Is this its intent?", "banking77", is_intent),
    ("Does it have this slot?", "snips", has_slot),
    ("Size of the party", "snips", party_sizes),
    ("Time of day", "nlupp", day_parts),
]


async def logprobs_for(service: Service, example: Example) -> dict[str, OptionLogprobs]:
    body = DecisionBody.model_validate({"state": example.state, "questions": {"asked": example.question}})
    decision = Decision(body, service.context)
    with closing(Submission(service.engine, decision.requests(), first_alone=True)) as submission:
        await submission.start()
        return decision.logprobs([event async for event in submission if isinstance(event, Finish)])["asked"]


def cell(examples: list[Example], logprobs: list[dict[str, OptionLogprobs]], weight: float) -> str:
    answers = [
        (option_probabilities(each, weight), example.label)
        for each, example in zip(logprobs, examples, strict=True)
    ]
    accuracy = mean(max(shares, key=shares.__getitem__) == label for shares, label in answers)
    loss = mean(-math.log(max(shares[label], 1e-9)) for shares, label in answers)
    return f"{accuracy:.2f} / {loss:.2f}"


async def measure(folder: Path, model: str, rows: int, skip: int) -> None:
    print("Accuracy / log loss, for each weight\n")
    print(
        "| Question | Type | Rows |", " | ".join(map(str, WEIGHTS)), "|\n" + "|---" * (3 + len(WEIGHTS)) + "|"
    )
    async with service_for(model) as service:
        for title, name, make in TASKS:
            examples = list(islice(make(load_workload(folder / f"{name}.jsonl")), skip, skip + rows))
            logprobs = [await logprobs_for(service, example) for example in examples]
            cells = (cell(examples, logprobs, weight) for weight in WEIGHTS)
            kind = examples[0].question["type"]
            print(f"| {title} | `{kind}` | {len(examples)} |", " | ".join(cells), "|", flush=True)


def main(folder: Path, model: str = DEFAULT_MODEL, rows: int = 48, skip: int = 0) -> None:
    asyncio.run(measure(folder, model, rows, skip))


if __name__ == "__main__":
    typer.run(main)
