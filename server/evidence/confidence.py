"""From the model's beliefs about a value's tokens to its confidence in the value."""

import math
from typing import NamedTuple

from formwork.engine.events import Belief

SPELLINGS = 3
"""A token of punctuation alone has about this many twins that mean the same, such as `"`, `",` and `"}`."""


class ScoredToken(NamedTuple):
    before: bytes
    """The value's text before this token."""
    lead: bytes
    """What the token holds before the value starts, such as a space."""
    has_content: bool
    """False where it holds only the value's quotation mark, or what follows the value."""
    belief: Belief


def confidence(tokens: list[ScoredToken]) -> float:
    """The probability of the whole value, had there been no mask. A value with no choice in it has 1."""
    return math.prod(map(_probability, tokens))


def _probability(token: ScoredToken) -> float:
    probability = math.exp(token.belief.logprob)
    if token.has_content:
        return probability
    # A rival with no quotation mark leads to another value, such as null.
    others = (logprob for piece, logprob in token.belief.rivals if piece.strip() and b'"' not in piece)
    return max(min(SPELLINGS * probability, 1 - sum(map(math.exp, others))), probability)


def probabilities(value: bytes, tokens: list[ScoredToken]) -> dict[bytes, float] | None:
    """A distribution over the JSON texts of an enum or a boolean, and None for any other value.

    Only the chosen value was followed to its end. Where a rival token begins several others, they get
    equal shares of it.
    """
    options = next((token.belief.options for token in tokens if token.belief.options), None)
    if options is None or value not in options:
        return None
    shares, remaining = dict.fromkeys(options, 0.0), 1.0
    for before, lead, _, belief in tokens:
        own, others = math.exp(belief.logprob), []
        for piece, logprob in belief.rivals:
            text = before + piece if before else piece.removeprefix(lead.rstrip()).lstrip()
            begun = [option for option in options if text and _agree(option, text)]
            if value in begun:
                own += math.exp(logprob)
            elif begun:
                others.append((begun, math.exp(logprob)))
        if total := own + sum(chance for _, chance in others):
            for begun, chance in others:
                for option in begun:
                    shares[option] += remaining * chance / total / len(begun)
            remaining *= own / total
    shares[value] += remaining
    return shares


def _agree(option: bytes, text: bytes) -> bool:
    """Whether `text` begins the option, or is all of it and then what follows a value."""
    return option.startswith(text) or (text.startswith(option) and text[len(option)] in b",]} \n\t\r")
