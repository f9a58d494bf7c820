"""What numbers and dates are written with in each language, from Unicode's CLDR by way of Babel."""

import re
import unicodedata
from collections import defaultdict
from dataclasses import dataclass, field
from functools import lru_cache

from babel import Locale, UnknownLocaleError

from formwork.caching import CacheEntry

DEFAULT_LOCALES = (
    "en en_GB en_IN af ar bg bn ca cs da de de_AT el es et fa fi fil fr he hi hr hu id it ja ko lt lv ms "
    "nb nl pl pt ro ru sk sl sr sv sw ta th tr uk ur vi zh zh_Hant"
)
"""The locales whose words for numbers and dates are always known. A request's locale adds its own."""

_DASHES = dict.fromkeys(map(ord, "\u2010\u2011\u2012\u2013\u2014\u2212"), "-")
_MARKS = _DASHES | {0x2019: "'", 0x066B: ".", 0x066C: "'"} | dict.fromkeys((0x200E, 0x200F, 0x061C))
_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}


@lru_cache(maxsize=64)
def parse_locale(tag: str) -> Locale:
    """The locale of a tag such as `de-DE`. Raises `ValueError`, with a message for the user."""
    try:
        return Locale.parse(tag.replace("_", "-"), sep="-")
    except (ValueError, UnknownLocaleError):
        raise ValueError(f"{tag[:40]!r} is not a known locale. Use a tag such as de-DE.") from None


def normalized(text: str) -> str:
    """The text with ASCII for every digit, dash and space. Unlike NFKC, it keeps `2²` apart from `22`."""
    text = unicodedata.normalize("NFC", text).translate(_MARKS | _FULL_WIDTH)
    return re.sub(r"(?![0-9])\d", lambda digit: str(int(digit[0])), " ".join(text.split()))


def word_key(word: str) -> str:
    """Normalizes a word for lookup in the tables of `Words`."""
    return normalized(word).casefold().strip(" .")


@dataclass
class Words:
    """The words that numbers and dates are written with, in tables keyed by `word_key`.

    A word can have several meanings, in different languages.
    """

    months: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    weekdays: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    scales: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    """The powers of ten that each scale word, such as "million" or "万", can stand for."""
    short_scales: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    """The powers of ten of abbreviations in Latin letters, such as "m" and "mi", which may also be units."""
    currencies: set[str] = field(default_factory=set)

    def add(self, locale: Locale) -> None:
        for table, names in ((self.months, locale.months), (self.weekdays, locale.days)):
            for context in ("format", "stand-alone"):
                for width in ("wide", "abbreviated"):
                    for number, name in names[context][width].items():
                        table[word_key(name)].add(number)
        for length, plurals in locale.compact_decimal_formats.items():
            for patterns in plurals.values():
                for magnitude, pattern in patterns.items():
                    if found := re.fullmatch(r"(0+)([^0;]+)", pattern.pattern.replace("'", "")):
                        word = word_key(found[2])
                        is_short = word.isascii() and (length == "short" or len(word) <= 3)
                        table = self.short_scales if is_short else self.scales
                        table[word].add(len(magnitude) - len(found[1]))
        money = map(str, (*locale.currency_symbols.values(), *locale.currencies, *locale.currencies.values()))
        # One letter, such as K for the kyat, is as likely a scale or a unit.
        self.currencies |= {word for name in money if len(word := word_key(name)) > 1 or not word.isascii()}


def known_words(tag: str | None) -> Words:
    """Returns the number and date words of the default locales and of `tag`.

    The first call on a machine takes about 0.5 s.
    """
    language = parse_locale(tag).language if tag else "en"
    return _words_with("en" if language in DEFAULT_LOCALES.split() else language)


@lru_cache(maxsize=8)
def _words_with(language: str) -> Words:
    inputs = language, unicodedata.unidata_version
    entry = CacheEntry[Words]("words", inputs, ["grammar/readings/locales.py"], ["babel"])
    return entry.get(lambda: _gather_words(language))


def _gather_words(language: str) -> Words:
    words = Words()
    for name in {*DEFAULT_LOCALES.split(), language}:
        words.add(Locale.parse(name))
    return words
