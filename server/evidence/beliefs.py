"""Computes the model's probability of a whole value from its probabilities for each token.

A value has many spellings: `1200`, `1200.0` and `"$1,200.00"`, or `",` and `"}` at a string's end. So each
likely alternative to a token is judged. It is the same value, another one, or doesn't tell yet.
"""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal
from enum import Enum, auto
from typing import NamedTuple

import regex

from formwork.engine.events import Belief, Token
from formwork.engine.values.rewriting.spellings import same_words

REACH = 128
"""The most bytes of a JSON value that an alternative token is compared with, and of a number's text."""

_NUMBER = re.compile(rb"-?\d+(?:\.\d+)?(?:[eE][-+]?\d{1,3})?")
_NUMBER_SO_FAR = regex.compile(
    r'["\s\p{Sc}]*(-?[0-9]*\.?[0-9]*(?:(?<=[0-9])[eE][-+]?[0-9]{0,3})?)(.?)', regex.S
)
_GROUP_MARK = re.compile(r"(?<=[0-9]),(?=[0-9])")
_VALUE_IN_TOKENS = re.compile(
    rb'(?>(?:"\s*:|[:,\[\s])*)("(?>(?:[^"\\]|\\.)*)"?|.*?(?=[,\]}\s]*\Z))', re.DOTALL
)
_SPACE = re.compile(r"(?:\s|\\[nrt])+")


class ScoredToken(NamedTuple):
    offset: int
    """The token's offset in the JSON value's text.

    Negative if it starts before the value, as with a space.
    """
    piece: bytes
    belief: Belief


class Likelihood(NamedTuple):
    """The model's probabilities for a value, before the mask and the temperature."""

    probability: float = 1.0
    """The probability that the model would write this value, in any spelling."""
    null: float = 0.0
    """The probability that the model would write null in this value's place."""

    def times(self, factor: float) -> "Likelihood":
        return self._replace(probability=self.probability * factor)

    def at_most(self, limit: float) -> "Likelihood":
        return self._replace(probability=min(self.probability, limit))


UNSUPPORTED = Likelihood(0.0)
"""The likelihood, zero, of a value that the server wrote and for which the model gave no probability."""


class _Verdict(Enum):
    SAME = auto()
    OTHER = auto()
    OPEN = auto()


def likelihood(text: bytes, tokens: list[ScoredToken], meaning: bytes = b"") -> Likelihood:
    """Computes the model's likelihood of a value from those of its tokens that were scored.

    `text` is the value as the model wrote it. `meaning` is the JSON text that it was rewritten to, if any.
    """
    number = (meaning or text).decode() if _is_number(meaning or text) else None
    probability = math.prod(_token_probability(text, number, token) for token in tokens)
    return Likelihood(probability, _null_chance(tokens[0]) if tokens else 0.0)


def with_key_words_merged(text: bytes, tokens: list[ScoredToken], words: list[str]) -> list[ScoredToken]:
    """Counts an alternative token that adds a word of the key to an enum's value as the chosen token.

    Under the key `travel_class`, `business class` means the same as `business`.
    """
    if not (
        text.endswith(b'"') and tokens and tokens[-1].belief.options and tokens[-1].offset == len(text) - 1
    ):
        return tokens
    *earlier, last = tokens
    echoes = {f"{gap}{word}".encode() for gap in " _-" for word in words}

    def merged(rival: tuple[bytes, float]) -> tuple[bytes, float]:
        is_echo = rival[0].lower() in echoes and not _begun(last.belief.options, text[:-1] + rival[0])
        return (last.piece, rival[1]) if is_echo else rival

    rivals, blocked = tuple(map(merged, last.belief.rivals)), last.belief.blocked
    belief = replace(last.belief, rivals=rivals, blocked=merged(blocked) if blocked else None)
    return [*earlier, last._replace(belief=belief)]


def adds_key_word(original: str, text: bytes, words: list[str]) -> bool:
    """Whether the model's `original` is a JSON string plus a word of its key, as `Business Class` is."""
    value = json.loads(text) if text.startswith(b'"') else None
    return value is not None and bool(same_words(original, (f"{value} {word}" for word in words)))


def revised_likelihood(
    kind: str, text: bytes, tokens: list[ScoredToken], replaced: Sequence[tuple[int, Sequence[Token]]]
) -> Likelihood:
    """Computes the likelihood of a value that the server changed. `kind` is the kind of change.

    Forced text has no probability, and must not get 1. `replaced` has what the model had written, at each
    offset where the server revised it.
    """
    first = replaced[0][1] if replaced and replaced[0][0] <= 0 else ()
    if kind == "nulled":
        return _of_null(first)
    if kind == "rewritten" and first:
        return _of_rewrite(first, text, tokens)
    if kind == "closed" or not tokens or not (replaced or kind == "mismatch"):
        return UNSUPPORTED
    own = likelihood(text, tokens)
    if kind == "mismatch" and first:
        # It chose again with its first words in view. It never believed this more than it doubted those.
        return own.at_most(1 - likelihood(*_value_in(first)).probability)
    slips = (token.belief.logprob for _, slip in replaced for token in slip if token.belief)
    return own.times(math.exp(sum(slips)))


def _of_rewrite(first: Sequence[Token], text: bytes, tokens: list[ScoredToken]) -> Likelihood:
    """Returns the likelihood of a value that the server rewrote: the original text's, times the rewrite's."""
    written, scored = _value_in(first)
    if not scored:
        return UNSUPPORTED
    counted = {token.belief for token in scored}
    share = math.exp(sum(belief.logprob - belief.legal for *_, belief in tokens if belief not in counted))
    return likelihood(written, scored, text).times(share)


def _of_null(first: Sequence[Token]) -> Likelihood:
    """Returns the likelihood of a null that the server substituted: the model's probability of null there."""
    _, scored = _value_in(first)
    if not scored or (token := scored[0]).offset > 0:
        return UNSUPPORTED
    chance = _null_chance(token)
    return Likelihood(chance, chance)


def _null_chance(token: ScoredToken) -> float:
    belief = token.belief
    rivals = (*belief.rivals, *filter(None, [belief.blocked])) if token.offset <= 0 else ()
    return sum(
        math.exp(logprob) for piece, logprob in rivals if (_in_value(token, piece) or b"").startswith(b"null")
    )


def _value_in(tokens: Sequence[Token]) -> tuple[bytes, list[ScoredToken]]:
    """Cuts the JSON value out of some generated tokens.

    Returns its text, and its tokens that have logprobs.
    """
    found = _VALUE_IN_TOKENS.match(b"".join(token.piece for token in tokens))
    assert found
    offset, scored = -found.start(1), []
    for token in tokens:
        if token.belief and offset + len(token.piece) > 0:
            scored.append(ScoredToken(offset, token.piece, token.belief))
        offset += len(token.piece)
    return found[1], scored


def _is_number(text: bytes) -> bool:
    return len(text) <= REACH and _NUMBER.fullmatch(text) is not None


def _token_probability(text: bytes, number: str | None, token: ScoredToken) -> float:
    """Returns the probability that the model keeps to the value at this token."""
    belief = token.belief
    masses = {_Verdict.SAME: math.exp(belief.logprob), _Verdict.OPEN: 0.0, _Verdict.OTHER: 0.0}
    for piece, logprob in belief.rivals:
        masses[_verdict(text, number, token, piece)] += math.exp(logprob)
    unlisted, removed = max(math.exp(belief.legal) - sum(masses.values()), 0), 1 - math.exp(belief.legal)
    if belief.blocked and (verdict := _verdict(text, number, token, belief.blocked[0])) is not _Verdict.OTHER:
        masses[verdict] += math.exp(belief.blocked[1])
        # Only the likeliest blocked token is known. The others are mostly its twins.
        removed = 0.0
    same = masses[_Verdict.SAME]
    return same and same / (same + masses[_Verdict.OTHER] + unlisted + removed)


def _verdict(text: bytes, number: str | None, token: ScoredToken, rival: bytes) -> _Verdict:
    """Says whether an alternative token would give the same JSON value, another one, or possibly either."""
    if (piece := _in_value(token, rival)) is None:
        return _Verdict.OTHER
    offset = max(token.offset, 0)
    if not piece and not offset:
        return _Verdict.OPEN
    if (options := token.belief.options) and (begun := _begun(options, text[:offset] + piece)):
        return _Verdict.SAME if text in begun else _Verdict.OTHER
    own = token.piece[offset - token.offset :]
    if number:
        verdict = _number_verdict(number, text[:offset] + piece, own.startswith(piece))
        if verdict is not _Verdict.OTHER or not text.startswith(b'"'):
            return verdict
    if text.startswith(b'"'):
        return _string_verdict(text[offset : offset + REACH], own, piece, offset)
    # A literal may be quoted, or have a capital as in Python.
    is_same = _folded(piece.strip(b'",]} \n')) == _folded(text[offset : offset + REACH])
    return _Verdict.SAME if is_same else _Verdict.OTHER


def _string_verdict(rest: bytes, own: bytes, rival: bytes, offset: int) -> _Verdict:
    """Says whether an alternative token would give the same JSON string as the chosen token.

    `own` is the chosen token, `offset` its place in the string, and `rest` the string from there on.
    """
    if not offset:
        if not rival.startswith(b'"'):
            # Digits with no quotes are the model's way to write a number, whichever it is.
            return _Verdict.OPEN if own == b'"' and rival[:1].isdigit() else _Verdict.OTHER
        if rival == b'"':
            return _Verdict.SAME if own == rival else _Verdict.OPEN
    if rival in (b"\\", b"\\u") and not rest[:1].isalnum() and rest != b'"':
        return _Verdict.OPEN
    # A tokenizer takes the longest token that fits, so a shorter one begins another word.
    if own.startswith(rival) and not rival.startswith(rest):
        return _Verdict.OTHER
    wanted, written = _folded(rival), _folded(rest)
    is_whole = wanted.startswith(written) and not wanted[len(written) :].strip(b",]} ")
    return _Verdict.SAME if is_whole or (wanted and written.startswith(wanted)) else _Verdict.OTHER


def _number_verdict(number: str, text: bytes, is_shorter: bool) -> _Verdict:
    """Says whether an alternative token would give the same number as the chosen token.

    `text` ends with the alternative, and `is_shorter` says that the chosen token begins with it.
    """
    found = _NUMBER_SO_FAR.match(_GROUP_MARK.sub("", text.decode(errors="replace")))
    assert found
    digits, after = found.groups()
    if not digits:
        return _Verdict.OTHER if after else _Verdict.OPEN
    if _is_number(digits.encode()) and Decimal(digits) == Decimal(number) and not after.isalnum():
        return _Verdict.SAME
    whole = number.partition(".")[0]
    ends_group = digits[-1].isdigit() and whole.startswith(digits) and (len(whole) - len(digits)) % 3 == 0
    if ends_group and after in ("", ","):
        return _Verdict.OPEN
    may_become = digits == f"{whole}." or (number.startswith(digits) and not is_shorter)
    return _Verdict.OPEN if may_become and not after else _Verdict.OTHER


def _in_value(token: ScoredToken, rival: bytes) -> bytes | None:
    """Returns the text that an alternative token would add to a JSON value.

    None if the token leads to no value at all, as `]` does.
    """
    if token.offset > 0:
        return rival
    lead, rival = token.piece[: -token.offset].strip(), rival.lstrip()
    if rival.startswith(lead):
        return rival[len(lead) :].lstrip()
    return b"" if lead.startswith(rival) else None


def _folded(text: bytes) -> bytes:
    """Folds a text's case and whitespace, so that two spellings of a value compare equal."""
    characters = text.decode(errors="surrogateescape").casefold()
    return _SPACE.sub(" ", characters).encode(errors="surrogateescape")


def option_shares(text: bytes, tokens: list[ScoredToken]) -> dict[bytes, float] | None:
    """A distribution over the JSON texts of an enum or a boolean, and None for any other value.

    Only the chosen value was followed to its end. Where a rival token begins several others, they get
    equal shares of it.
    """
    options = next((token.belief.options for token in tokens if token.belief.options), None)
    if options is None or text not in options:
        return None
    shares, remaining = dict.fromkeys(options, 0.0), 1.0
    for token in tokens:
        own, others = math.exp(token.belief.logprob), []
        for rival, logprob in token.belief.rivals:
            piece = _in_value(token, rival)
            begun = _begun(options, text[: max(token.offset, 0)] + piece) if piece else []
            if text in begun:
                own += math.exp(logprob)
            elif begun:
                others.append((begun, math.exp(logprob)))
        if total := own + sum(chance for _, chance in others):
            for begun, chance in others:
                for option in begun:
                    shares[option] += remaining * chance / total / len(begun)
            remaining *= own / total
    shares[text] += remaining
    return shares


def _begun(options: tuple[bytes, ...], text: bytes) -> list[bytes]:
    """Returns the enum options that a reply beginning with `text` could be."""
    return [
        option
        for option in options
        if option.startswith(text) or (text.startswith(option) and text[len(option)] in b",]} \n\t\r")
    ]
