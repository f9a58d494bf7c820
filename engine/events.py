"""The events that the engine streams for a request.

Each choice gives any number of `Delta`s, then one `Finish`.
"""

from dataclasses import dataclass
from typing import Literal

from formwork.grammar.protocols import Intervention

Origin = Literal["sampled", "forced", "drafted"]
Channel = Literal["content", "reasoning"]
FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, slots=True)
class Logprobs:
    """A token's logprobs, after the mask, bias and penalties, and before temperature and truncation."""

    chosen: float
    top: tuple[tuple[int, float], ...] = ()
    """The likeliest legal tokens with their logprobs, best first."""
    legal: float = 0.0
    """The log of the probability that the model gave to all legal tokens together, if asked for.

    Adding it to a token's logprob gives that token's logprob without the grammar's mask.
    """
    blocked_best: tuple[int, float] | None = None
    """The model's likeliest token and its unmasked logprob, if the grammar's mask removed it.

    It is set only together with `legal`.
    """


@dataclass(frozen=True, slots=True)
class Belief:
    """The model's probabilities at one token before the grammar's mask, for confidence scores."""

    logprob: float
    rivals: tuple[tuple[bytes, float], ...] = ()
    """The text and logprob of the likeliest other legal tokens."""
    options: tuple[bytes, ...] = ()
    """The JSON texts of all values that the schema allows at this token, if they are an enum."""
    legal: float = 0.0
    """The log of the probability that the model gave to all legal tokens together."""
    blocked: tuple[bytes, float] | None = None
    """The text and logprob of the model's likeliest token, if the mask removed it."""


# Not frozen, nor is `Delta`: one is made for every token, and freezing makes that several times as slow.
@dataclass(slots=True)
class Token:
    id: int
    origin: Origin
    piece: bytes
    """The bytes that the token adds to the reply's reasoning or content."""
    logprobs: Logprobs | None = None
    belief: Belief | None = None
    """The model's probabilities at this token before the grammar's mask, for confidence scores.

    None for a forced token outside any JSON value.
    """
    replaced: tuple["Token", ...] = ()
    """The tokens that the model had written before a repair replaced them. Set on the first new token.

    They are a whole value with the token that ended it, or else a few characters inside a string.
    """


@dataclass(slots=True)
class Delta:
    choice: int
    channel: Channel
    text: str
    """The new text of the reply, in whole characters only, so it can lag behind `tokens`."""
    tokens: tuple[Token, ...]


@dataclass(slots=True)
class Usage:
    """The token counts of one choice of a reply."""

    prompt_tokens: int
    cached_tokens: int = 0
    completion_tokens: int = 0
    """How many tokens were generated, counting the reasoning and the stop token."""
    reasoning_tokens: int = 0
    forced_tokens: int = 0
    drafted_tokens: int = 0
    accepted_prediction_tokens: int = 0
    rejected_prediction_tokens: int = 0
    forward_passes: int = 0


@dataclass(frozen=True, slots=True)
class Finish:
    choice: int
    reason: FinishReason
    usage: Usage
    prompt_logprobs: tuple[Logprobs, ...] = ()
    """The logprobs of each prompt token from `Request.score_from` on."""
    interventions: tuple[Intervention, ...] = ()
    stop_string: str | None = None
    """The request's stop string that ended the reply, if one did."""


Event = Delta | Finish
