"""Finding a date or a time of day in a source, in any form that the date readers know."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

import regex

from formwork.grammar.readings.dates import Moment, read_date, read_time
from formwork.grammar.readings.locales import known_words

Span = tuple[int, int]

REACH = 20
"""The most characters between two parts of one written date, such as its month's name and its year."""

_FIGURES = re.compile(
    r"(?<![\d.])(?:\d{1,4}([-/]|\. ?)\d{1,2}\1\d{1,4}|\d{1,2}/\d{1,2}|\d{1,2}\.\d{1,2}\.|\d{8})(?!\d)"
    r"|(?:\d{4} ?[年년] ?)?\d{1,2} ?[月월] ?\d{1,2} ?[日일号]"
)
_CLOCK = re.compile(
    r"(?<![\d:])\d{1,2}(?:[:.h]\d\d(?::\d\d)?)?(?P<half> ?[ap]\.?m\b)?(?![\d:]\d|\d)", re.IGNORECASE
)
_WORD = regex.compile(r"[\p{L}\p{M}]{3,}")
_SURE_MONTH = regex.compile(r"\p{Lu}|\p{L}{4}|[月월]")
_NUMBER = re.compile(r"\d+(?:st|nd|rd|th|er)?")
_DAYS = re.compile(r"(?<!\d)(\d{1,2}) ?[-\u2013] ?(\d{1,2})(?!\d)")


class WrittenDates:
    """Finds dates and times in a source text. An ambiguous date matches under each order of day and month."""

    def __init__(self, source: str, locale: str | None) -> None:
        self._source = source
        self._locale = locale

    def find(self, text: str) -> list[Span]:
        """Finds the source's passages that state the same date as `text`, or else the same time of day."""
        if moments := [each for each in read_date(text) if each.day and each.year]:
            return [span for moment in moments for span in self._of_moment(moment)]
        clocks = read_time(text) if ":" in text else []
        return [span for clock in clocks for span in self._times.get((clock.hour, clock.minute), ())]

    def covers(self, start: int, end: int) -> bool:
        """Whether a range of the source text lies inside a longer date or time."""
        index = bisect_right(self._all, (start, len(self._source)))
        nearby = self._all[max(index - 3, 0) : index]
        return any(end <= last and (first, last) != (start, end) for first, last in nearby)

    def _of_moment(self, moment: Moment) -> Iterator[Span]:
        clock = moment.clock
        times = self._times.get((clock.hour, clock.minute), ()) if clock else ()
        for (start, end), year in self._dates.get((moment.month, moment.day), ()):
            if year in (None, moment.year):
                yield start, next((last for first, last in times if 0 <= first - end < REACH), end)

    @cached_property
    def _all(self) -> list[Span]:
        found = (entry for entries in self._dates.values() for entry in entries)
        # Without a year, `4/5` is as likely a share, and `4 out` English as a day of October in Portuguese.
        dates = {span for span, year in found if year or _SURE_MONTH.search(self._source, *span)}
        times = (span for spans in self._times.values() for span in spans)
        return sorted(dates | {span for span in times if ":" in self._source[slice(*span)]})

    @cached_property
    def _times(self) -> dict[tuple[int, int], list[Span]]:
        times = defaultdict(list)
        for found in _CLOCK.finditer(self._source):
            for clock in () if found[0].isdigit() else read_time(found[0]):
                times[clock.hour, clock.minute].append(found.span())
                if clock.hour < 12 and not found["half"]:
                    times[clock.hour + 12, clock.minute].append(found.span())
        return times

    @cached_property
    def _dates(self) -> dict[tuple[int, int | None], list[tuple[Span, int | None]]]:
        """Indexes the source's dates by month and day. Each entry has its passage and its year."""
        dates = defaultdict(list)
        in_figures = ((found.span(), read_date(found[0])) for found in _FIGURES.finditer(self._source))
        for span, moments in (*in_figures, *self._worded()):
            for moment in moments:
                dates[moment.month, moment.day].append((span, moment.year))
        return dates

    def _worded(self) -> Iterator[tuple[Span, list[Moment]]]:
        """Yields the source's dates that name their month in words, taking the longest around each name."""
        source, months = self._source, known_words(self._locale).months
        for word in _WORD.finditer(source):
            if word[0].casefold() not in months:
                continue
            before = list(_NUMBER.finditer(source, max(word.start() - REACH, 0), word.start()))[-2:]
            after = list(_NUMBER.finditer(source, word.end(), word.end() + REACH))[:3]
            starts = [*(each.start() for each in before), word.start()]
            ends = [*(each.end() for each in reversed(after)), word.end()]
            spans = sorted(((start, end) for start in starts for end in ends), key=lambda s: s[0] - s[1])
            read = ((span, self._read(source[slice(*span)])) for span in spans[:-1])
            if longest := next((each for each in read if each[1]), None):
                yield longest

    def _read(self, text: str) -> list[Moment]:
        """Returns the dates that a text can mean.

        A range of days, such as `3-5 March`, gives both its ends.
        """
        texts = {_DAYS.sub(r"\1", text), _DAYS.sub(r"\2", text), text}
        return [moment for each in texts for moment in read_date(each, self._locale)]
