"""Whether the words beside a passage name a value's field, as `Total:` and the `boxes` of `40 boxes` do."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import lru_cache

import regex

from formwork.server.evidence.leaves import Path, key_of
from formwork.server.evidence.occurrences import lowercase

BEFORE, AFTER = 48, 24
"""How many characters before and after a source passage are searched for words that name its field."""
MAX_DESCRIPTION = 200
MIN_SIMILARITY = 0.5
DESCRIBED = 0.6
"""The weight of a word of a field's description in matching the text near a passage. A key's word has 1."""
PAST_FIGURE = 0.3
"""The weight of a word near a passage as its field's name, if a number stands between the two."""

_KEY_WORD = regex.compile(r"\p{Lu}+(?!\p{Ll})|\p{Lu}?[\p{Ll}\p{Lo}\p{M}]+")
_WORD = regex.compile(r"[\p{L}\p{M}]+(?:-[\p{L}\p{M}]+)*")
_FIGURE = re.compile(r"(?<![^\W_])\d[\d.,]*+(?! ?%)")
_CLAUSE_END = re.compile(r"[,;!?] ")
_WORDS_AFTER = regex.compile(r"[\p{L}\p{M} ]*")


class Labels:
    """Scores how well the words around a passage of one source name each field of one schema."""

    def __init__(self, lowercase_source: str, descriptions: Mapping[str, str]) -> None:
        """Prepares label matching for a source.

        `descriptions` maps the fields' keys to their descriptions.
        """
        self._source = lowercase_source
        words = {key: set(_words(lowercase(text[:MAX_DESCRIPTION]))) for key, text in descriptions.items()}
        uses = Counter(word for key, own in words.items() for word in own | set(key_words(key)))
        # A word that several fields have tells none of them apart, and a short one is mostly grammar.
        self._described = {
            key: [word for word in own if uses[word] == 1 and len(word) > 3] for key, own in words.items()
        }
        self._known: dict[tuple[str, int, int], float] = {}

    def agreement(self, path: Path, start: int, end: int) -> float:
        """How well the words beside a passage name the field at `path`, from 0 to 1."""
        key = key_of(path)
        if (key, start, end) not in self._known:
            self._known[key, start, end] = self._agreement(key, list(self._nearby(start, end)))
        return self._known[key, start, end]

    def _agreement(self, key: str, nearby: list[tuple[str, float]]) -> float:
        def best(name: str) -> float:
            return max((weight * _similarity(name, word) for word, weight in nearby), default=0.0)

        scores = [best(word) for word in key_words(key)] or [0.0]
        by_key = max((max(scores) + sum(scores) / len(scores)) / 2, best("".join(key_words(key))))
        return max([by_key, *(DESCRIBED * best(word) for word in self._described.get(key, ()))])

    def _nearby(self, start: int, end: int) -> Iterator[tuple[str, float]]:
        """Yields the source's words near a passage that could name its field, weighted by their place."""
        *earlier, before = self._source[max(start - BEFORE, 0) : start].split("\n")
        # A passage that begins its line may have its label on the line above.
        if earlier and not _WORD.search(before) and not _FIGURE.search(earlier[-1]):
            before = f"{earlier[-1]} {before}"
        for figures, part in enumerate(reversed(_FIGURE.split(before))):
            words = _words(_CLAUSE_END.split(part.rstrip(" .,:"))[-1])
            for index, word in enumerate(words):
                between = len(words) - 1 - index
                # A label's first word heads it. After another word, as in `sub total`, it may mean less.
                weight = 0.8 / (1 + between / 4) if index else 1 / (1 + between / 20)
                yield word, weight * PAST_FIGURE**figures
                if between:
                    yield word + words[index + 1], (weight if not index else 0.8) * PAST_FIGURE**figures
        after = _WORDS_AFTER.match(self._source, end, end + AFTER)
        assert after
        yield from zip(_words(after[0]), (1.0, 0.6), strict=False)


def _words(text: str) -> list[str]:
    return [word.replace("-", "") for word in _WORD.findall(text)]


@lru_cache(maxsize=1024)
def key_words(key: str) -> list[str]:
    """Splits a key such as `like_this` or `likeThis` into words in lower case."""
    return [lowercase(word) for word in _KEY_WORD.findall(key[:BEFORE])]


@lru_cache(maxsize=16384)
def _similarity(name: str, word: str) -> float:
    """Scores two words by their share of common trigrams, so that a plural, compound or misprint matches."""
    ours, theirs = ({f" {text} "[at : at + 3] for at in range(len(text))} for text in (name, word))
    shared = 2 * len(ours & theirs) / (len(ours) + len(theirs))
    # Without spaces in the script, a whole phrase is one word.
    contained = MIN_SIMILARITY * (len(name) > (3 if name.isascii() else 0) and name in word)
    return shared if shared >= MIN_SIMILARITY else contained
