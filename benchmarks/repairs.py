"""What each value policy adds: F1 with all of them, and with each switched off in turn.

python -m benchmarks.repairs SET.jsonl[:ROWS[:MAX_TOKENS]] ... [--model MODEL] [--quantize int8] [--save FILE]

Replies are greedy, so a row is asked again without a policy only if that policy revised it. A set whose
schema has a free string is run with quotes too. Nothing here is timed, so it may share the machine.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import typer
from scipy.stats import binomtest

from benchmarks.calls import is_right, with_object
from formwork import LLM
from formwork.engine.options import DEFAULT_MODEL
from formwork.engine.values import policies
from formwork.engine.values.nulling import Nulling
from formwork.engine.values.policy import Revision, ValuePolicy
from formwork.grammar.json.cursor import JsonCursor
from formwork.grammar.pointers import value_at
from formwork.server.clientside import strict_format
from formwork.server.extraction.counts import Counts, count_values

CLIENTS = 16
MAX_TOKENS = 256
KV_CACHE_TOKENS = 16_384
Json = dict[str, Any]
Policy = type[ValuePolicy]


class Score(NamedTuple):
    """One reply's counts of right and wrong values, from which F1 is computed.

    A reply's tool calls count as one value, which is right if all of them are.
    """

    counts: Counts
    is_valid: bool
    reply: Json


def f1(scores: Iterable[Score]) -> float:
    """Returns the F1 of some scores, or 1 if neither the replies nor the labels have a value."""
    total = sum((score.counts for score in scores), Counts()).f1
    return 1.0 if total is None else total


def scored(row: Json, choice: Json) -> Score:
    is_valid, message = choice["finish_reason"] != "length", choice["message"]
    if "tools" in row:
        calls = [with_object(call["function"]) for call in message.get("tool_calls") or ()]
        counts = Counts(right=1) if is_right(calls, row["expected"]) else Counts(wrong=1)
    else:
        counts = count_values(json.loads(message["content"]) if is_valid else None, row["expected"])
    return Score(counts, is_valid, choice)


def without_nulls(choice: Json) -> Json:
    """Returns a reply with the model's original text restored where the server replaced it by null."""
    if choice["finish_reason"] == "length":
        return choice
    document = json.loads(choice["message"]["content"])
    for nulled in (each for each in choice["interventions"] or () if each["kind"] == "nulled"):
        pointer, _, last = nulled["pointer"].rpartition("/")
        parent = value_at(document, pointer)
        parent[int(last) if isinstance(parent, list) else last] = nulled["original"]
    return choice | {"message": {"content": json.dumps(document)}}


def has_free_string(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return False
    if "string" in schema.get("type", ()) and not schema.keys() & {"enum", "const", "format", "pattern"}:
        return True
    return any(map(has_free_string, [schema.get("items"), *schema.get("properties", {}).values()]))


class Run:
    """The replies to one data set, with all value repairs on and with each switched off in turn."""

    def __init__(self, llm: LLM, rows: list[Json], quote: bool, max_tokens: int) -> None:
        self._llm, self._rows = llm, rows
        self._fields: Json = {
            "temperature": 0,
            "max_tokens": max_tokens,
            "structured_outputs": {"quote": quote},
        }
        self.revised: dict[Policy, set[int]] = {policy: set() for policy in policies.POLICIES}
        self.on = self._ask(range(len(rows)), [self._watched(policy) for policy in self.revised])
        self.off = {policy: self.on | self._without(policy) for policy in self.revised}

    def _without(self, policy: Policy) -> dict[int, Score]:
        numbers = sorted(self.revised[policy])
        if policy is Nulling:
            # The model never sees its nulls, so the rest of the reply stays as it is.
            return {n: scored(self._rows[n], without_nulls(self.on[n].reply)) for n in numbers}
        return self._ask(numbers, [each for each in self.revised if each is not policy])

    def _watched(self, policy: Policy) -> Policy:
        revised = self.revised[policy]

        def review(watched: ValuePolicy, cursor: JsonCursor) -> Revision | None:
            if revision := policy.review(watched, cursor):
                revised.add(watched.reply.request.sampling.seed or 0)
            return revision

        return type(policy.__name__, (policy,), {"review": review})

    def _ask(self, numbers: Sequence[int], active: list[Policy]) -> dict[int, Score]:
        def ask(number: int) -> Score:
            row = self._rows[number]
            shape: Json = (
                {"tools": row["tools"]}
                if "tools" in row
                else {"response_format": strict_format("record", row["schema"])}
            )
            # A greedy reply ignores its seed, which here tells a policy the row's number.
            reply = self._llm.chat(row["messages"], seed=number, **shape, **self._fields)
            return scored(row, reply.choices[0].model_dump())

        with patch.object(policies, "POLICIES", tuple(active)), ThreadPoolExecutor(CLIENTS) as threads:
            return dict(zip(numbers, threads.map(ask, numbers), strict=True))


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_totals(runs: list[Run]) -> None:
    """Prints, for each repair policy, a sign test over the replies whose F1 it changed."""
    print("\n| Policy | Replies revised | Better | Worse | p | Valid only with it |\n" + "|---" * 6 + "|")
    for policy in policies.POLICIES:
        pairs = [(run.on[number], run.off[policy][number]) for run in runs for number in run.revised[policy]]
        gains = [f1([on]) - f1([off]) for on, off in pairs]
        better, worse = sum(gain > 0 for gain in gains), sum(gain < 0 for gain in gains)
        chance = f"{binomtest(better, better + worse).pvalue:.2g}" if better + worse else "-"
        saved = sum(on.is_valid and not off.is_valid for on, off in pairs)
        print_row(policy.__name__, len(pairs), better, worse, chance, saved)


def main(
    sets: list[str], model: str = DEFAULT_MODEL, quantize: str | None = None, save: Path | None = None
) -> None:
    """Prints each set's F1 with and without each policy. `--save` writes every reply."""
    print_row("Set", "Rows", "F1", *(f"Without {policy.__name__}" for policy in policies.POLICIES))
    print("|---" * (3 + len(policies.POLICIES)) + "|")
    runs: list[Run] = []
    replies: dict[str, Json] = defaultdict(dict)
    with LLM(model, quantize=quantize, kv_cache_tokens=KV_CACHE_TOKENS) as llm:
        for entry in sets:
            path, count, max_tokens, *_ = *entry.split(":"), "", ""
            with Path(path).open(encoding="utf-8") as lines:
                rows = [json.loads(line) for line in islice(lines, int(count) if count else None)]
            for quote in (False, True)[: 1 + has_free_string(rows[0].get("schema"))]:
                runs.append(run := Run(llm, rows, quote, int(max_tokens or MAX_TOKENS)))
                name = f"`{Path(path).stem}`" + ", quotes" * quote
                without = (
                    f"{f1(run.off[policy].values()):.2f} ({len(numbers)})" if numbers else "-"
                    for policy, numbers in run.revised.items()
                )
                print_row(name, len(rows), f"{f1(run.on.values()):.2f}", *without)
                for label, scores in [("", run.on), *((each.__name__, off) for each, off in run.off.items())]:
                    replies[name][label] = list(scores.values())
                if save:
                    save.write_text(json.dumps(replies, default=vars), encoding="utf-8")
    print_totals(runs)


if __name__ == "__main__":
    typer.run(main)
