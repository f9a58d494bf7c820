"""Prometheus metrics. Names keep vLLM's suffixes, and no label holds text from a request."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from formwork.server.observability.logs import note

if TYPE_CHECKING:
    from formwork.engine.front import EngineFront

PREFIX = "formwork"
_REQUEST_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 640)
_TOKEN_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.3, 0.6, 1.25, 2.5, 10)


class Metrics:
    """The server's Prometheus metrics.

    Each instance has its own registry, so that several engines can live in one process.
    """

    def __init__(self, engine: "EngineFront", failure_codes: Iterable[str]) -> None:
        self.registry = CollectorRegistry()
        self.registry.register(_EngineCollector(engine))
        ProcessCollector(registry=self.registry)
        self.http_requests = self._counter("http_requests", "HTTP requests.", "route", "status")
        successes = self._counter("request_success", "Requests that got a whole reply.", "finished_reason")
        self._successes = {reason: successes.labels(reason) for reason in ("stop", "length")}
        self._failures = self._counter("request_failure", "Requests refused, failed or left.", "code")
        # An alert can only see the first increase of a series that already exists.
        for code in failure_codes:
            self._failures.labels(code)
        self.first_token = self._histogram("time_to_first_token", "Arrival to first token.", _REQUEST_SECONDS)
        self._latency = self._histogram("e2e_request_latency", "Arrival to last token.", _REQUEST_SECONDS)
        self.between_tokens = self._histogram(
            "inter_token_latency", "Time between a choice's outputs, for each token in them.", _TOKEN_SECONDS
        )

    def count_success(self, reason: str, seconds: float) -> None:
        self._successes[reason].inc()
        self._latency.observe(seconds)
        note(finish_reason=reason)

    def count_failure(self, code: str) -> None:
        self._failures.labels(code).inc()
        note(error=code)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(name, meaning, labels, namespace=PREFIX, registry=self.registry)

    def _histogram(self, name: str, meaning: str, buckets: tuple[float, ...]) -> Histogram:
        return Histogram(
            name, meaning, namespace=PREFIX, unit="seconds", registry=self.registry, buckets=buckets
        )


class _EngineCollector(Collector):
    """Reads the engine's own counts when scraped, so that they cost a step nothing."""

    def __init__(self, engine: "EngineFront") -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        engine = self._engine
        totals, load, grammars = engine.totals, engine.load(), engine.grammar_stats
        gauges = [
            ("engine_healthy", engine.healthy, "1 while the engine can serve."),
            ("num_requests_running", load.running, "Sequences in the running batch."),
            ("num_requests_waiting", load.waiting, "Sequences queued, or waiting for a compile."),
            ("kv_cache_usage_perc", load.kv_cache_usage, "The share of blocks that live requests hold."),
            ("grammar_cache_entries", grammars.cached, "Compiled grammars in the cache."),
            ("grammar_matchers_checked_out", grammars.matchers_checked_out, "Matchers in use."),
        ]
        counters = [
            ("num_preemptions", totals.preemptions, "Sequences that gave up their blocks."),
            ("prompt_tokens", totals.prompt_tokens, "Prompt tokens."),
            ("generation_tokens", totals.generation_tokens, "Generated tokens, of any origin."),
            ("prefix_cache_queries", totals.prefix_cache_queries, "Tokens looked up in the prefix cache."),
            ("prefix_cache_hits", totals.prefix_cache_hits, "Tokens found in the prefix cache."),
            ("forward_passes", totals.forward_passes, "Forward passes."),
            ("forward_seconds", totals.forward_seconds, "Time in forward passes."),
            ("forced_tokens", totals.forced_tokens, "Tokens that a constraint fixed."),
            ("draft_tokens", totals.draft_tokens, "Guessed tokens put to the model."),
            ("accepted_draft_tokens", totals.accepted_draft_tokens, "Guessed tokens that were right."),
            ("masks", totals.masks, "Token masks filled."),
            ("mask_seconds", totals.mask_seconds, "Time filling token masks."),
            (
                "grammar_retries",
                totals.grammar_retries,
                "Rollbacks after a failed value check or a dead end.",
            ),
            ("grammar_compiles", grammars.compiles, "Constraints compiled or refused."),
            ("grammar_compile_seconds", grammars.compile_seconds, "Time compiling constraints."),
            ("grammar_refusals", grammars.refusals, "Constraints refused."),
            ("grammar_cache_hits", grammars.cache_hits, "Constraints found compiled or compiling."),
            ("grammar_cache_misses", grammars.cache_misses, "Constraints that had to be compiled."),
        ]
        for name, value, meaning in gauges:
            yield GaugeMetricFamily(f"{PREFIX}_{name}", meaning, float(value))
        for name, value, meaning in counters:
            yield CounterMetricFamily(f"{PREFIX}_{name}", meaning, value)
        interventions = CounterMetricFamily(
            f"{PREFIX}_interventions", "Values that the server changed or ended.", labels=["kind"]
        )
        for kind, count in totals.interventions.items():
            interventions.add_metric([kind], count)
        yield interventions
