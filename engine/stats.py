"""The engine's running totals and present load. Plain data, for whoever exports them."""

from dataclasses import dataclass, field
from typing import get_args

from formwork.grammar.protocols import InterventionKind


@dataclass
class Totals:
    forward_passes: int = 0
    forward_seconds: float = 0.0
    mask_seconds: float = 0.0
    masks: int = 0
    preemptions: int = 0
    prompt_tokens: int = 0
    generation_tokens: int = 0
    forced_tokens: int = 0
    draft_tokens: int = 0
    """How many drafted tokens the model was given to verify."""
    accepted_draft_tokens: int = 0
    prefix_cache_queries: int = 0
    """How many prompt tokens were looked up in the prefix cache."""
    prefix_cache_hits: int = 0
    grammar_retries: int = 0
    interventions: dict[str, int] = field(
        default_factory=lambda: dict.fromkeys(get_args(InterventionKind), 0)
    )
    """How many repairs and other interventions the finished replies had, by kind."""


@dataclass(frozen=True)
class Load:
    running: int
    waiting: int
    """How many requests are queued, counting those whose constraint is still compiling."""
    kv_cache_usage: float
    """The share of blocks that live requests hold, from 0 to 1."""
