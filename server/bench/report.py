"""Scores a benchmark's replies, after the clock stops, since the client may share the server's cores."""

import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from formwork.server.bench.workload import Case
from formwork.server.extraction.counts import Counts, count_values
from formwork.server.jsontext import NotJson, parse

CUT_OFF = "cut off by the token limit"


@dataclass
class Reply:
    text: str = ""
    finish_reason: str | None = None
    tokens: int | None = None
    forward_passes: int | None = None
    seconds: float = 0.0
    first_token_seconds: float | None = None
    error: str | None = None


@dataclass(frozen=True)
class Percentiles:
    """Percentiles of a benchmark's latency, in seconds."""

    p50: float
    p90: float
    p99: float


@dataclass(frozen=True)
class Report:
    """The figures of one benchmark run.

    A figure is None where the server or the workload gives no way to tell it.
    """

    model: str
    concurrency: int
    requests: int
    valid: int
    validity: float
    seconds: float
    docs_per_s: float
    """Valid replies a second. Invalid ones don't count, so that speed can't come from saying less."""
    field_accuracy: float | None
    """The share of the expected values that came back right, in a valid reply."""
    f1: float | None
    """The F1 of the replies' non-null values against the expected ones. Extra values count against it."""
    tokens_per_s: float | None
    tokens_per_doc: float | None
    tokens_per_pass: float | None
    latency: Percentiles | None
    """Latency percentiles of the answered requests. Refusals are left out."""
    first_token: Percentiles | None
    failures: dict[str, int]
    """How many replies were not valid, by reason."""


def score(
    cases: Sequence[Case], replies: Sequence[Reply], *, model: str, concurrency: int, seconds: float
) -> Report:
    failures: Counter[str] = Counter()
    fields, right, counts = 0, 0, Counts()
    for case, reply in zip(cases, replies, strict=True):
        expected = set() if case.expected is None else set(_leaves(case.expected))
        fields += len(expected)
        document = None
        if failure := _failure(case, reply):
            failures[failure] += 1
        elif case.expected is not None:
            document = parse(reply.text)
            right += len(expected.intersection(_leaves(document)))
        counts += count_values(document, case.expected)

    valid = len(cases) - failures.total()
    answered = [reply for reply in replies if reply.error is None]
    tokens = _total([reply.tokens for reply in answered])
    passes = _total([reply.forward_passes for reply in answered])
    return Report(
        model=model,
        concurrency=concurrency,
        requests=len(cases),
        valid=valid,
        validity=valid / len(cases),
        seconds=seconds,
        docs_per_s=valid / seconds,
        field_accuracy=_ratio(right, fields),
        f1=counts.f1 if counts.expected else None,
        tokens_per_s=_ratio(tokens, seconds),
        tokens_per_doc=_ratio(tokens, len(answered)),
        tokens_per_pass=_ratio(tokens, passes),
        latency=_percentiles([reply.seconds for reply in answered]),
        first_token=_percentiles([s for reply in answered if (s := reply.first_token_seconds) is not None]),
        failures=dict(failures.most_common()),
    )


def _failure(case: Case, reply: Reply) -> str | None:
    if reply.error is not None or (validator := case.validator()) is None:
        return reply.error
    try:
        return None if validator.is_valid(parse(reply.text)) else "breaks the schema"
    except NotJson:
        return CUT_OFF if reply.finish_reason == "length" else "not JSON"


def _leaves(value: Any, path: tuple[str | int, ...] = ()) -> Iterator[tuple[Any, ...]]:
    if isinstance(value, dict):
        for key, member in value.items():
            yield from _leaves(member, (*path, key))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _leaves(item, (*path, index))
    else:
        # In Python, True == 1.
        yield path, value, isinstance(value, bool)


def _total(counts: list[int | None]) -> int | None:
    known = [count for count in counts if count is not None]
    return sum(known) if known and len(known) == len(counts) else None


def _ratio(amount: float | None, per: float | None) -> float | None:
    return amount / per if amount is not None and per else None


def _percentiles(seconds: list[float]) -> Percentiles | None:
    if not seconds:
        return None
    # `quantiles` needs two samples.
    cuts = statistics.quantiles(seconds if len(seconds) > 1 else seconds * 2, n=100, method="inclusive")
    return Percentiles(p50=cuts[49], p90=cuts[89], p99=cuts[98])
