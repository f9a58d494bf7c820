"""The grammar compiler's counters, for metrics."""

from dataclasses import dataclass


@dataclass
class CompilerStats:
    compiles: int = 0
    compile_seconds: float = 0.0
    refusals: int = 0
    cache_hits: int = 0
    cache_misses: int = 0
    cached: int = 0
    matchers_checked_out: int = 0
