"""Parses numbers with separators, a sign in any style, a currency or a scale."""

import re
from decimal import Decimal

import regex
from babel.numbers import get_decimal_symbol

from formwork.grammar.readings.locales import Words, known_words, normalized, parse_locale, word_key

MAX_CHARACTERS = 80

_AMOUNT = re.compile(
    r"(?P<before>\D*?)(?P<digits>[0-9]+(?:[,.' ][0-9]+)*|(?<![^\W\d])\.[0-9]+)(?P<after>\D*)"
)
_EXPONENTIAL = re.compile(r"[-+]?[0-9]+(?:\.[0-9]+)?[eE][-+]?[0-9]{1,2}")
# In threes, or in twos before the last three as in India.
_WHOLE = re.compile(r"[0-9]*|[1-9][0-9]{0,2}(\D)(?:[0-9]{3}\1)*[0-9]{3}|[1-9][0-9]?,(?:[0-9]{2},)+[0-9]{3}")
# The cent and the mill are parts of a unit.
_CURRENCY_SIGN = regex.compile(r"[a-z]{0,3}[^\P{Sc}¢₥￠]")


def read_number(text: str, locale: str | None = None) -> list[Decimal]:
    """Parses a written number in every possible way, in ascending order. `1,459` has two readings.

    A locale settles which mark is the decimal one, where either could be. The currency is not part of
    a reading. A text with anything else in it, such as a unit, `<` or `%`, has none.
    """
    text = normalized(text) if len(text) <= MAX_CHARACTERS else ""
    if _EXPONENTIAL.fullmatch(text):
        return [Decimal(text)]
    if not (amount := _AMOUNT.fullmatch(text)):
        return []
    before, digits, after = amount.groups()
    # `50,-` is a whole amount, and no debit.
    after = re.sub(r"^[,.]--?", "", after)
    signs = re.sub(r"[^-+()]", "", before), re.sub(r"[^-+()]", "", after)
    is_negative = signs in (("-", ""), ("", "-"), ("(", ")"))
    if not is_negative and signs not in (("", ""), ("+", "")):
        return []
    before, after = (word_key(re.sub(r"[-+()]", " ", part)) for part in (before, after))
    # `(2)` is a label more often than a debit, and the dash of `- 5` may be a bullet.
    if (signs[0] == "(" and digits.isdigit() and not (before or after)) or text.startswith("- "):
        return []
    powers = _powers_of_ten(before, after, known_words(locale)) if before or after else {0}
    by_mark = {mark: number for mark in ".," if (number := _with_decimal_mark(digits, mark)) is not None}
    if locale and (mark := normalized(get_decimal_symbol(parse_locale(locale)))) in by_mark:
        by_mark = {mark: by_mark[mark]}
    sign = "-" if is_negative else ""
    return sorted({Decimal(f"{sign}{number}e{power}") for number in by_mark.values() for power in powers})


def _with_decimal_mark(digits: str, mark: str) -> str | None:
    whole, found, fraction = digits.partition(mark)
    if not _WHOLE.fullmatch(whole) or (found and not fraction.isdigit()):
        return None
    return f"{re.sub(r'[^0-9]', '', whole) or 0}.{fraction}"


def _powers_of_ten(before: str, after: str, words: Words) -> set[int]:
    """Returns the powers of ten that the words around a number, such as "million", can stand for.

    Empty unless they are a scale and a currency.
    """

    def is_currency(word: str) -> bool:
        is_scale = word in words.scales or word in words.short_scales
        return bool(_CURRENCY_SIGN.fullmatch(word)) or (word in words.currencies and not is_scale)

    if before and not is_currency(before):
        return set()
    if not after or is_currency(after):
        return {0}
    powers: set[int] = set()
    for cut in range(1, len(after) + 1):
        scale, currency = word_key(after[:cut]), word_key(after[cut:])
        splits_word = after[cut - 1 : cut + 1].isascii() and after[cut - 1 : cut + 1].isalpha()
        if not currency or (is_currency(currency) and not splits_word):
            # Only an amount of money shows that `5 m` is no length.
            short = words.short_scales.get(scale) if before or currency else None
            powers |= words.scales.get(scale) or short or set()
    return powers
