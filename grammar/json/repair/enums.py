"""Finds the listed strings that a text means, in another case or wording."""

import unicodedata
from collections.abc import Sequence

import regex

_NEGATIONS = {"no", "not", "non", "never", "without", "neither", "nor", "t"}
_NEGATIONS |= {"nicht", "kein", "keine", "pas", "sans", "sin"}
"""`t` is what is left of `n't`."""
_ABSENT = {"", "na", "null", "nil", "none", "unknown"}
_ABSENT |= {"notspecified", "notmentioned", "notprovided", "notavailable"}
_WORD = regex.compile(r"\p{Lu}+(?!\p{Ll})|\p{Lu}?[\p{Ll}\p{Lo}\p{Lm}]+|\p{N}+")


def matching_options(text: str, options: Sequence[str]) -> list[str]:
    """Options with the same letters, or else that the text contains, or else that contain it.

    A negation in one and not in the other rules an option out.
    """
    if text in options:
        return [text]
    words = _words(text)
    if not words:
        return []
    worded = {option: _words(option) for option in options}
    if same := [option for option, own in worded.items() if "".join(own) == "".join(words)]:
        return same
    stems = _stems(words)
    stemmed = {option: _stems(own) for option, own in worded.items() if own}
    agreeing = {option: own for option, own in stemmed.items() if not (own ^ stems) & _NEGATIONS}
    inside = {option: own for option, own in agreeing.items() if own <= stems}
    largest = [option for option, own in inside.items() if not any(own < other for other in inside.values())]
    return largest or [option for option, own in agreeing.items() if stems < own]


def means_absent(text: str) -> bool:
    return regex.sub(r"[\s/._?-]", "", text).casefold() in _ABSENT


def _words(text: str) -> list[str]:
    bare = regex.sub(r"\p{Mn}", "", unicodedata.normalize("NFKD", text))
    return [word.casefold() for word in _WORD.findall(bare)]


def _stems(words: list[str]) -> set[str]:
    return {word.removesuffix("s") if len(word) > 4 else word for word in words}
