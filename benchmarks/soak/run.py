"""Drives a soak against a running server."""

import asyncio
import json
import random
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path

import httpx

from benchmarks.launch import Launched
from benchmarks.soak.cases import CHAT, TOWNS, Case, canary, crowd
from benchmarks.soak.judge import Fault, judge, last_response
from benchmarks.soak.mix import mixed_cases
from benchmarks.soak.server import KEYS, KV_CACHE_TOKENS, PLACES
from benchmarks.soak.stores import Filler
from formwork.server.clientside import authorization
from formwork.server.manifest import require_manifest

CLIENTS = 64
TRIES = 300
"""How often a client retries a 429. Without retries, most requests would never reach the engine."""
HELD = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc", "grammar_matchers_checked_out")
CLEAR_LEAD = 0.1
"""The lead in logprob that rounding in another batch shape cannot overturn."""


@dataclass
class Report:
    outcomes: Counter[tuple[str, str]] = field(default_factory=Counter)
    """The number of replies, by kind of request and outcome."""
    faults: list[str] = field(default_factory=list)
    overloaded: int = 0


class Soak:
    def __init__(self, server: Launched, seed: int, tuned: Path | None = None) -> None:
        self.report = Report()
        self._server = server
        self._tuned_schema = require_manifest(tuned).record_schema if tuned else None
        self._canaries = {town: self._idle_answer(town) for town in TOWNS}
        self._rng = random.Random(seed)
        # Apart, so that the requests don't depend on how often clients had to retry.
        self._jitter = random.Random(seed)

    def overload(self, requests: int) -> None:
        """Forces a preemption, overloads the server with the mix, and waits until it is idle."""
        asyncio.run(self._send_all([crowd(KV_CACHE_TOKENS)], 1))
        mix = mixed_cases(requests, self._rng, self._canaries, self._tuned_schema)
        asyncio.run(self._send_all(mix, CLIENTS))
        self._wait_until_idle()

    def fill(self, filler: Filler) -> None:
        asyncio.run(self._send_all([filler.make(self._rng) for _ in range(filler.batch)], PLACES))

    def _idle_answer(self, town: str) -> str:
        body = {**canary(town), "logprobs": True, "top_logprobs": 2}
        reply = httpx.post(self._server.url + CHAT, json=body, headers=authorization(KEYS[0]), timeout=120)
        tokens = reply.raise_for_status().json()["choices"][0]["logprobs"]["content"]
        clear = takewhile(lambda t: t["logprob"] - t["top_logprobs"][1]["logprob"] > CLEAR_LEAD, tokens)
        return "".join(token["token"] for token in clear)

    def _wait_until_idle(self) -> None:
        deadline = time.monotonic() + 20
        while any((held := {name: self._server.metric(name) for name in HELD}).values()):
            if time.monotonic() > deadline:
                self.report.faults.append(f"the idle server still holds {held}")
                return
            time.sleep(0.2)

    async def _send_all(self, cases: list[Case], clients: int) -> None:
        shared = iter(cases)
        await asyncio.gather(*(self._client(shared) for _ in range(min(clients, len(cases)))))

    async def _client(self, cases: Iterator[Case]) -> None:
        headers = {"content-type": "application/json"}
        # There is no TLS here, and loading certificates for each client takes seconds.
        async with httpx.AsyncClient(
            base_url=self._server.url, headers=headers, timeout=120, verify=False
        ) as http:
            for case in cases:
                await self._try(http, case)

    async def _try(self, http: httpx.AsyncClient, case: Case) -> None:
        response = None
        try:
            response = await self._send(http, case)
            outcome = judge(case, response)
        except TimeoutError:
            outcome = "left"
        except (httpx.TransportError, Fault) as fault:
            outcome, ending = "fault", response and response.text[-400:]
            problem = f"{fault!r}; the reply ends {ending!r}; the request was {case.body!s:.500}"
            self.report.faults.append(f"{case.kind}: {problem}")
        self.report.outcomes[case.kind, outcome] += 1
        if case.then and response and response.is_success and outcome != "fault":
            for following in case.then(last_response(response), case.key):
                await self._try(http, following)

    async def _send(self, http: httpx.AsyncClient, case: Case) -> httpx.Response:
        content = case.body if isinstance(case.body, bytes) else json.dumps(case.body)
        headers = authorization(case.key)
        for _ in range(TRIES):
            async with asyncio.timeout(case.leave_after):
                response = await http.request(case.method, case.route, content=content, headers=headers)
            if response.status_code != 429 or "retry-after" not in response.headers:
                break
            self.report.overloaded += 1
            await asyncio.sleep(float(response.headers["retry-after"]) * self._jitter.uniform(1, 4))
        return response
