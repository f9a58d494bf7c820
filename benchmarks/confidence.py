"""How well confidence tells right values from wrong ones, on sets that its weights never saw.

python -m benchmarks.confidence record OUT.jsonl SET.jsonl[:ROWS] ... [--model MODEL] [--quote]
python -m benchmarks.confidence fit OUT.jsonl ...

`record` runs the model, and appends each value's signals and whether it is right. `fit` needs no model.
It measures each set with weights fitted on the other sets, and prints the weights fitted on all.
"""

import asyncio
import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import typer
from scipy.optimize import minimize
from scipy.special import expit
from scipy.stats import rankdata

from formwork.server.bench.workload import Case, load_workload
from formwork.server.clientside import CHAT, strict_format
from formwork.server.evidence.confidence import WEIGHTS, confidence, terms
from formwork.server.evidence.leaves import Path as Keys
from formwork.server.evidence.signals import Signals
from formwork.server.extraction.counts import count_values

MODEL = "ibm-granite/granite-4.0-350m"
CLIENTS = 32
MAX_TOKENS = 512
CALIBRATION_BINS = 5
PENALTY = 1
"""The L2 penalty on the regression's weights, relative to the loss of one value."""

app = typer.Typer(add_completion=False)


class Judged(NamedTuple):
    """One extracted value, with its confidence signals and whether it matches its label."""

    model: str
    quote: bool
    set: str
    row: int
    signals: Signals
    right: bool
    """Whether the extracted value matches its label. Array items are paired by similarity."""
    item_right: bool
    """Whether the whole array item around the extracted value is right, which is how F1 counts."""


def judge(document: Any, expected: Any, keys: Keys) -> tuple[bool, bool]:
    """Returns whether the value at `keys` is right, and whether the array item that holds it is."""
    item_right = None
    for key in keys:
        document = document[key]
        if isinstance(key, str):
            expected = expected.get(key) if isinstance(expected, dict) else None
        else:
            items = expected or []
            item_right = document in items if item_right is None else item_right
            expected = max(items, key=lambda item: count_values(document, item).right, default=None)
    return document == expected, document == expected if item_right is None else item_right


async def recorded(model: str, quote: bool, sets: list[str], out: Path) -> None:
    from benchmarks.in_process import service_for

    slots = asyncio.Semaphore(CLIENTS)

    async def ask(name: str, row: int, case: Case) -> list[Judged]:
        body = {
            "messages": case.messages,
            "response_format": strict_format("record", case.json_schema),
            "structured_outputs": {"quote": quote},
            "evidence": True,
            "temperature": 0,
            "max_tokens": MAX_TOKENS,
        }
        async with slots, service.generation(CHAT, json.dumps(body).encode()) as generation:
            (choice,) = (await generation.whole())["choices"]
        if choice["finish_reason"] != "stop":
            return []
        document = json.loads(choice["message"]["content"])
        return [
            Judged(model, quote, name, row, each.signals, *judge(document, case.expected, each.observed.path))
            for each in generation.recorders[0].findings()
        ]

    async with service_for(model) as service:
        for path, _, rows in (entry.partition(":") for entry in sets):
            name, cases = Path(path).stem, load_workload(Path(path))[: int(rows) if rows else None]
            replies = await asyncio.gather(*(ask(name, *each) for each in enumerate(cases)))
            with out.open("a") as file:
                for value in (value for reply in replies for value in reply):
                    print(json.dumps(value._asdict() | {"signals": value.signals._asdict()}), file=file)
            print(f"{name}: {sum(map(bool, replies))} of {len(cases)} replies have values", flush=True)


@app.command()
def record(out: Path, sets: list[str], model: str = MODEL, quote: bool = False) -> None:
    asyncio.run(recorded(model, quote, sets, out))


def read_values(paths: list[Path]) -> Iterator[Judged]:
    for path in paths:
        for row in map(json.loads, path.read_text().splitlines()):
            yield Judged(**row | {"signals": Signals(**row["signals"])})


def fitted(values: list[Judged]) -> dict[str, float]:
    """Fits the confidence weights, with each set counting the same. Repaired values are left out."""
    values = [each for each in values if each.signals.presence and not each.signals.intervention]
    inputs = np.array([[terms(each.signals)[name] for name in WEIGHTS] for each in values], float)
    right, sizes = np.array([each.right for each in values]), Counter(each.set for each in values)
    counts = np.array([len(values) / len(sizes) / sizes[each.set] for each in values])

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        scores = inputs @ weights
        total = counts @ (np.logaddexp(0, scores) - right * scores) + PENALTY * weights @ weights / 2
        return total, inputs.T @ (counts * (expit(scores) - right)) + PENALTY * weights

    return dict(
        zip(WEIGHTS, minimize(loss, np.zeros(len(WEIGHTS)), jac=True).x.round(2).tolist(), strict=True)
    )


def auroc(scores: np.ndarray, right: np.ndarray) -> str:
    if right.all() or not right.any():
        return "-"
    return f"{(rankdata(scores)[right].mean() - (right.sum() + 1) / 2) / (~right).sum():.2f}"


def calibration_error(scores: np.ndarray, right: np.ndarray) -> str:
    bins = np.minimum(scores * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)
    return f"{np.abs(np.bincount(bins, scores - right)).sum() / len(right):.2f}"


def cells(values: list[Judged], weights: dict[str, float]) -> list[object]:
    scores = np.array([confidence(each.signals, weights) for each in values])
    likelihoods = np.array([each.signals.probability for each in values])
    right, item_right = np.array([(each.right, each.item_right) for each in values]).T
    filled = np.array([each.signals.kind != "null" for each in values])
    return [
        len({each.row for each in values}),
        f"{right[filled].sum()} of {filled.sum()}",
        auroc(likelihoods[filled], right[filled]),
        auroc(scores[filled], right[filled]),
        auroc(scores[filled], item_right[filled]),
        auroc(scores, right),
        calibration_error(scores[filled], right[filled]),
    ]


@app.command()
def fit(recordings: list[Path]) -> None:
    values, runs = list(read_values(recordings)), defaultdict(list)
    for each in values:
        runs[each.model, each.quote, each.set].append(each)
    unseen = {
        name: fitted([each for each in values if each.set != name]) for name in {key[2] for key in runs}
    }
    print(
        "| Model | Quotes | Set | Rows | Right | Likelihood | Confidence | Whole items | With nulls |", end=""
    )
    print(" Calibration error |\n" + "|---" * 10 + "|")
    for (model, quote, name), own in runs.items():
        row = [Path(model).name, "yes" if quote else "no", f"`{name}`", *cells(own, unseen[name])]
        print("|", " | ".join(map(str, row)), "|")
    print("\nWEIGHTS =", json.dumps(fitted(values), indent=4))


if __name__ == "__main__":
    app()
