"""Finding a number in a source, with any separators, digits, sign or scale, or in words."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from functools import cached_property, lru_cache

import regex
from unicode_rbnf import RbnfEngine
from unicode_rbnf.engine import RbnfError

from formwork.grammar.readings.locales import known_words, normalized, parse_locale, word_key
from formwork.grammar.readings.numbers import MAX_CHARACTERS, read_number

MAX_IN_WORDS = 10**9

_MARKS = ".,'\u2019\u066b\u066c\uff0c\uff0e"
_FIGURE = re.compile(rf"\d+(?:[{_MARKS}]\d+)*(?:e[-+]?\d\d?\b)?|(?<![\w.])\.\d+")
_SPACED = re.compile(rf"(?<![\d{_MARKS}])\d{{1,3}}(?:[ \xa0\u202f\u2009]\d{{3}})+(?:[.,]\d+)?(?!\d)")
_FRACTION = re.compile(
    r"(?<![\d/.,])(?:(\d{1,4})(?: |(?!\d)))?(\d\d?[/\u2044]\d\d?|[¼-¾\u2150-\u215e])(?![\d/]|[.,]\d)"
)
_MINUS = r"[-\u2010-\u2014\u2212\uff0d]"
_CURRENCY = r"(?:[a-z]{0,3}\p{Sc}|[a-z]{2,3}\.?)"
# These two are matched backwards from the digits.
_MINUS_BEFORE = regex.compile(rf"(?r)(?<!\d){_MINUS} ?(?:{_CURRENCY} ?)?")
_BRACKET_BEFORE = regex.compile(rf"(?r)\((?:{_CURRENCY} ?)?")
_MINUS_AFTER = regex.compile(rf"(?: ?{_CURRENCY})?{_MINUS}(?!\w)")
_BRACKET_AFTER = regex.compile(rf"(?: ?{_CURRENCY})?\)")
_NEXT_WORD = regex.compile(r"\s?([\p{L}\p{M}]{1,20})")


class WrittenNumbers:
    """Finds numbers in one source, which is given in lower case."""

    def __init__(self, source: str, locale: str | None) -> None:
        self._source = source
        self._locale = locale

    def in_digits(self, number: Decimal) -> Iterator[tuple[int, int, bool]]:
        """Finds a number written in digits in the source text.

        Yields each match's start and end, and whether it is a whole number there, sign included.
        """
        size = number.copy_abs()
        digits = "".join(map(str, number.as_tuple().digits)).strip("0")
        for start, figure_end, is_whole in self._figures.get(digits, ()):
            readings = _readings(self._source[start:figure_end])
            if not (end := figure_end if size in readings else self._scaled(figure_end, readings, size)):
                continue
            if number >= 0:
                yield start, end, is_whole
            else:
                yield (*signed, is_whole) if (signed := self._signed(start, end)) else (start, end, False)

    def as_fraction(self, number: Decimal) -> list[tuple[int, int]]:
        """Finds where the source writes a number as a fraction, such as `3/4`, `1 1/2` or `2½`."""
        return self._fractions.get(number, [])

    def in_words(self, number: Decimal) -> list[tuple[int, int]]:
        """Finds where the source spells out a whole number, in English or in the locale's language."""
        if not (0 <= number <= MAX_IN_WORDS and number == int(number)):
            return []
        language = parse_locale(self._locale).language if self._locale else "en"
        spellings = [each for each in _spellings(int(number), language) if each[0] in self._source]
        if not spellings:
            return []
        forms = (r"(?:,? and |[-\s,]*)".join(map(re.escape, words)) for words in spellings)
        # A hyphen makes `twenty-one` another number than `one`.
        pattern = rf"(?<![-\w])(?:{'|'.join(forms)})\b"
        return [found.span() for found in re.finditer(pattern, self._source)]

    @cached_property
    def _figures(self) -> dict[str, list[tuple[int, int, bool]]]:
        """Indexes the source's numbers by their significant digits, which no separator or scale changes."""
        figures = defaultdict(list)
        for start, end, is_whole in self._all_figures():
            if end - start <= MAX_CHARACTERS:
                text = self._source[start:end].partition("e")[0]
                digits = re.sub(r"\D", "", text if text.isascii() else normalized(text))
                figures[digits.strip("0")].append((start, end, is_whole))
        return figures

    @cached_property
    def _fractions(self) -> dict[Decimal, list[tuple[int, int]]]:
        fractions = defaultdict(list)
        for found in _FRACTION.finditer(self._source):
            above, below = map(Decimal, re.split("[/\u2044]", unicodedata.normalize("NFKC", found[2])))
            if 0 < above < below:
                fractions[Decimal(found[1] or 0) + above / below].append(found.span())
        return fractions

    def _all_figures(self) -> Iterator[tuple[int, int, bool]]:
        yield from ((*found.span(), True) for found in _SPACED.finditer(self._source))
        for found in _FIGURE.finditer(self._source):
            yield *found.span(), True
            # Commas also part the cells of a row, and dots the parts of a date.
            if "," in found[0] or found[0].count(".") > 1:
                pieces = re.finditer(r"[^,]+" if "," in found[0] else r"\d+", found[0])
                yield from (
                    (found.start() + each.start(), found.start() + each.end(), False) for each in pieces
                )

    def _scaled(self, end: int, readings: list[Decimal], size: Decimal) -> int | None:
        """Finds a scale word after a number, as in `1,5 Mio.`, that gives it this size. Returns its end."""
        if not (found := _NEXT_WORD.match(self._source, end)):
            return None
        words = known_words(self._locale)
        # Where words have no spaces between them, the scale is the first character.
        for word in (found[1], *(() if found[1].isascii() else found[1][0])):
            powers = {*words.scales.get(word_key(word), ()), *words.short_scales.get(word_key(word), ())}
            if any(reading.scaleb(power) == size for reading in readings for power in powers):
                return found.start(1) + len(word)
        return None

    def _signed(self, start: int, end: int) -> tuple[int, int] | None:
        source = self._source
        if minus := _MINUS_BEFORE.match(source, 0, start):
            return minus.start(), end
        if minus := _MINUS_AFTER.match(source, end):
            return start, minus.end()
        opening, closing = _BRACKET_BEFORE.match(source, 0, start), _BRACKET_AFTER.match(source, end)
        return (opening.start(), closing.end()) if opening and closing else None


def _readings(figure: str) -> list[Decimal]:
    return [Decimal(figure)] if figure.isdecimal() else read_number(figure)


@lru_cache(maxsize=1024)
def _spellings(number: int, language: str) -> list[list[str]]:
    """Returns the ways to spell a number in words, each as a list of words, the longest first."""
    texts: set[str] = set()
    for name in {"en", language} & set(_LANGUAGES):
        with suppress(RbnfError):
            texts.update(_speller(name).format_number(number).text_by_ruleset.values())
    return [re.split(r"[-\s,\xad]+", text.lower()) for text in sorted(texts, key=len, reverse=True) if text]


_LANGUAGES = RbnfEngine.get_supported_languages()
_speller = lru_cache(maxsize=8)(RbnfEngine.for_language)
