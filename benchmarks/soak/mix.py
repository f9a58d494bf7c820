"""Shuffles every kind of soak request into one round, under several API keys."""

import random
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from benchmarks.soak.cases import CHAT, Case, chat, generation_cases, leaving, malformed
from benchmarks.soak.files import file_cases
from benchmarks.soak.server import KEYS
from benchmarks.soak.tuned import tuned_cases


def _maybe_streamed(case: Case, rng: random.Random) -> Case:
    assert isinstance(case.body, dict)
    return replace(case, body={**case.body, "seed": rng.randrange(10**6), "stream": rng.random() < 0.5})


def mixed_cases(
    count: int, rng: random.Random, canaries: Mapping[str, str], tuned_schema: dict[str, Any] | None
) -> list[Case]:
    """Makes a round of `count` requests. `canaries` has the start of each town's idle answer."""
    tenth = count // 10
    cases = [leaving(rng) for _ in range(tenth)] + [malformed(rng) for _ in range(tenth)]
    while len(cases) < count - 1:
        kinds = generation_cases(rng, canaries) + [_maybe_streamed(case, rng) for case in file_cases(rng)]
        if tuned_schema:
            kinds += [_maybe_streamed(case, rng) for case in tuned_cases(tuned_schema, rng)]
        rng.shuffle(kinds)
        cases += kinds[: count - 1 - len(cases)]
    cases = [replace(case, key=rng.choice(KEYS)) for case in cases]
    cases.append(Case("wrong key", CHAT, chat("Hi"), key="unknown", refusals=(401,)))
    rng.shuffle(cases)
    return cases
