"""The data types of a generation request and its sampling parameters."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from formwork.engine.images import PromptImages
from formwork.engine.thinking import Thinking
from formwork.grammar.constraints import Constraint


@dataclass(frozen=True)
class SamplingParams:
    temperature: float = 1.0
    """The sampling temperature. 0 is greedy."""
    top_p: float = 1.0
    top_k: int = 0
    """How many of the likeliest tokens to sample from. 0 is all."""
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: int | None = None
    """How many alternatives to report beside each token's own logprob. None reports nothing."""

    @cached_property
    def greedy(self) -> bool:
        return self.temperature == 0 or self.top_k == 1 or self.top_p == 0

    @cached_property
    def penalized(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty) or self.repetition_penalty != 1


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    sampling: SamplingParams = field(default_factory=SamplingParams)
    constraint: Constraint | None = None
    choices: int = 1
    max_tokens: int | None = None
    """The most tokens to generate. By default, all the room that the context and the cache leave."""
    min_tokens: int = 0
    stop: tuple[str, ...] = ()
    close_on_length: bool = False
    thinking: Thinking | None = None
    prediction: str = ""
    """Text that the reply is expected to repeat. It is only a source of drafts."""
    cache_salt: str = ""
    """A label for the caches. Requests share prefixes and draft history only under the same salt."""
    user: str = ""
    """The end user. Under one salt, users share no draft history, and no cache beyond `shared_tokens`."""
    shared_tokens: int = 0
    """How many leading prompt tokens, the system turn, may be shared among users in the prefix cache."""
    coalesce: bool = True
    speculate: bool = True
    adapter: int | None = None
    """The index of the request's LoRA adapter in `EngineOptions.adapters`. None is the base model."""
    images: PromptImages | None = None
    source: str = ""
    """The source document: the text that extracted values may be quoted from."""
    written: str = ""
    """The prefilled start of the answer, with which the prompt ends. The constraint covers it too."""
    leading_space: bool = False
    """Whether the tokenizer puts a space before a text's first word, which is no part of the answer."""
    stop_tokens: frozenset[int] = frozenset()
    """Token ids that end the reply as stop strings do: under a constraint, only where it is complete."""
    ignore_eos: bool = False
    """Whether to generate past the model's stop tokens. It is refused together with a constraint."""
    score_from: int | None = None
    """The position from which to report the logprobs of the prompt's tokens. It is at least 1.

    `sampling.logprobs` says how many alternatives. With it, `max_tokens` may be 0.
    """
    evidence: bool = False
    """Whether to report the model's unmasked probabilities for the tokens of the answer's JSON values."""
    repair: bool | None = None
    """Whether the server may revise the values of a JSON answer. None leaves that to the engine's options."""
    locale: str | None = None
    """A locale tag such as `de-DE`, which settles how the source's numbers and dates are read."""

    @property
    def private_salt(self) -> str:
        """Returns the cache salt for data that only this request's end user may share."""
        return repr((self.cache_salt, self.user))
