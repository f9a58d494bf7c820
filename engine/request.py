"""What the engine is asked for. Plain data."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from formwork.grammar.constraints import Constraint


@dataclass(frozen=True)
class SamplingParams:
    temperature: float = 1.0
    """0 is greedy."""
    top_p: float = 1.0
    top_k: int = 0
    """0 is off."""
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: int | None = None
    """How many alternatives to report beside each token's own logprob. None reports nothing."""

    @property
    def penalized(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty) or self.repetition_penalty != 1


@dataclass(frozen=True)
class Thinking:
    """The prompt ends inside a thinking block, which the text `end` closes."""

    end: str
    budget: int | None = None
    gap: str = ""
    """The whitespace that the model expects after `end`. It is supplied where a constraint would mask it."""


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    sampling: SamplingParams = field(default_factory=SamplingParams)
    constraint: Constraint | None = None
    choices: int = 1
    max_tokens: int | None = None
    """By default, all the room that the context and the cache leave."""
    min_tokens: int = 0
    stop: tuple[str, ...] = ()
    close_on_length: bool = False
    thinking: Thinking | None = None
    keep_special_tokens: bool = False
    """Spell special tokens out in the text, as some tool formats need. Never the stop tokens."""
    prediction: str = ""
    """Text that the reply is expected to repeat. It is only a source of drafts."""
    cache_salt: str = ""
    """Requests share cached prefixes and draft history only under the same salt."""
    coalesce: bool = True
    speculate: bool = True
