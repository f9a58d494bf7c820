"""Searches for a short text that validly completes a partial reply, under any grammar and its checks.

The search is depth-first, in an order that closes what is open. It can fail to find an ending, or
miss the very shortest, but an ending that it gives has been accepted by the guide.
"""

import string
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby, islice, product
from time import thread_time

from formwork.grammar.guides.matching import MatcherGuide
from formwork.grammar.vocabulary.tokens import is_legal

Move = tuple[int, ...]
"""The tokens of one step in the search for a reply's valid ending. The last step is a stop token."""

FEW_TRIES = 2_000
MAX_TRIES = 20_000
"""The most tokens tried in one stage of the search for a valid ending to a reply."""
MAX_SECONDS = 0.4
"""The time limit of each stage of the search for a reply's valid ending, in case the grammar is slow."""
TRIES_A_MASK = 20
MAX_ALTERNATIVES = 16
MAX_PADDING = 4096
RECENT_MOVES = 512


def _singly(text: bytes) -> list[bytes]:
    return [bytes([byte]) for byte in text]


_CLOSERS = _singly(b'}]);>",:')
_WAYS_OUT_OF_TEXT = _singly(b"\"\n'<>.)];,`")
_ONLY_IN_FREE_TEXT = b"~"
_PREFERRED = (
    f"@{string.digits}{string.ascii_uppercase}{string.ascii_lowercase}.{string.punctuation} \n".encode()
)
_ANY = bytes(dict.fromkeys(_PREFERRED + bytes(range(256))))
_CLASSES = bytes.maketrans((string.digits + string.ascii_letters).encode(), b"0" * 10 + b"a" * 26 + b"A" * 26)


def search_ending(
    guide: MatcherGuide, enough: int, markers: Sequence[int] = (), example: bytes = b""
) -> list[int] | None:
    """Searches for a few tokens that validly complete a partial reply, or returns None.

    `markers` are the special tokens that the grammar uses, and `example` is a text that may end it.
    """
    start = len(guide.tokens)
    try:
        for tries, closers in product((FEW_TRIES, MAX_TRIES), (_CLOSERS, [])):
            search = _Search(guide, closers, markers, example, tries)
            if path := search.complete([]):
                return search.shorten(path, enough)
        return None
    finally:
        guide.truncate(start)


class _Search:
    def __init__(
        self, guide: MatcherGuide, closers: list[bytes], markers: Sequence[int], example: bytes, tries: int
    ) -> None:
        self._guide = guide
        self._closers = closers
        """The closing punctuation that the search for a reply's ending tries first.

        That suits nested text, but can loop.
        """
        self._vocabulary = guide.backends.vocabulary
        self._retokenizer = guide.backends.retokenizer
        self._stop = (self._vocabulary.stop_tokens[0],)
        self._markers = [(marker,) for marker in markers]
        self._example = example
        self._start = len(guide.tokens)
        self._start_stage(tries)

    def complete(self, path: list[Move]) -> list[Move] | None:
        """Extends a partial ending of the reply to a stop token, depth-first, or returns None.

        The guide must have accepted `path` already.
        """
        position = len(self._guide.tokens)
        path = list(path)
        choices = [self._legal_moves(path)]
        while choices and path[-1:] != [self._stop] and self._may_go_on():
            if move := next(choices[-1], None):
                path.append(move)
                choices.append(self._legal_moves(path))
            else:
                choices.pop()
                del path[-1:]
        self._guide.truncate(position)
        return path if choices and path[-1:] == [self._stop] else None

    def shorten(self, path: list[Move], enough: int) -> list[int]:
        """Shortens a reply's ending to `enough` tokens, by trying the alternatives to each step in turn."""
        self._start_stage(MAX_TRIES)
        best = self._retokenize(path)
        step = 0
        while len(best) > enough and step < len(path) and self._may_go_on():
            before = path[:step]
            self._replay(before)
            moves = (
                m
                for m in self._legal_moves(before)
                if m != path[step] and not self._vocabulary.text_of(m).isspace()
            )
            others = [self.complete([*before, move]) for move in islice(moves, MAX_ALTERNATIVES)]
            for other in filter(None, others):
                if len(tokens := self._retokenize(other)) < len(best):
                    path, best = other, tokens
            step += 1
        return best

    def _start_stage(self, tries: int) -> None:
        self._tries_left = tries
        self._deadline = thread_time() + MAX_SECONDS

    def _may_go_on(self) -> bool:
        return self._tries_left > 0 and thread_time() < self._deadline

    def _legal_moves(self, path: list[Move]) -> Iterator[Move]:
        """Yields the next steps of a reply's ending that the constraint accepts.

        Each stays accepted while it is yielded.
        """
        position = len(self._guide.tokens)
        tried = set()
        for move in self._candidates(path):
            if move and move not in tried:
                tried.add(move)
                if self._take(move):
                    yield move
                    self._guide.truncate(position)

    def _candidates(self, path: list[Move]) -> Iterator[Move]:
        split = self._retokenizer.split
        if forced := self._guide.matcher.forced_bytes():
            yield split(forced)
            return
        yield self._stop
        if cursor := self._guide.cursor():
            yield from map(split, list(cursor.examples()))
        yield from self._markers
        if self._example and self._allows(split(self._example) + self._stop):
            yield split(self._example)
        recent = self._since_closer(path)
        if self._allows(split(_ONLY_IN_FREE_TEXT)):
            yield from self._ways_out_of_text(thorough=not recent)
            if self._closers:
                yield split(b"\n")
        elif self._closers:
            if self._vocabulary.text_of(self._guide.tokens[-2:]).rstrip().endswith((b":", b"[", b",")):
                yield from map(split, (b"]", b"null", b"0"))
            yield from map(split, self._closers)
        # The kinds of byte used least of late come first, which leads out of a pattern's loops.
        kinds, used = Counter(recent.translate(_CLASSES)), Counter(recent)
        for byte in sorted(self._legal_bytes(), key=lambda byte: (kinds[_CLASSES[byte]], used[byte])):
            yield split(bytes([byte]))

    def _legal_bytes(self) -> list[int]:
        mask = self._vocabulary.empty_mask()
        self._guide.matcher.fill_mask(mask)
        self._tries_left -= TRIES_A_MASK
        of_byte = self._guide.backends.tokens.of_byte
        return [byte for byte in _ANY if byte in of_byte and is_legal(mask, of_byte[byte])]

    def _ways_out_of_text(self, thorough: bool) -> Iterator[Move]:
        split = self._retokenizer.split
        for way in map(split, _WAYS_OUT_OF_TEXT):
            if self._allows(way + self._stop) or (
                self._allows(way) and not self._allows(way + split(_ONLY_IN_FREE_TEXT))
            ):
                yield way
        if thorough:
            # The string can't close yet: it is too short, or lacks a byte, such as an address's `@`.
            yield self._padded_end()
            if not self._allows(split(b'"')):
                yield from (split(b'a%ca"' % byte) for byte in _PREFERRED)

    def _padded_end(self) -> Move:
        """Pads a string with the fewest dots that meet its minimum length, and closes it."""
        split = self._retokenizer.split

        def enough_or_too_many(count: int) -> bool:
            return self._allows(split(b"." * count + b'"')) or not self._allows(split(b"." * count))

        bound = next((1 << n for n in range(MAX_PADDING.bit_length()) if enough_or_too_many(1 << n)), 0)
        count = bisect_left(range(bound), True, key=enough_or_too_many)
        return split(b"." * count + b'"') if count else ()

    def _since_closer(self, path: list[Move]) -> bytes:
        text = self._vocabulary.text_of([move[-1] for move in path[-RECENT_MOVES:]])
        return text[max((text.rfind(closer) for closer in self._closers), default=-1) + 1 :]

    def _retokenize(self, path: list[Move]) -> list[int]:
        """Re-encodes a reply's ending in fewer tokens, if the constraint accepts those too."""
        stepwise = [token for move in path for token in move]
        joined: list[int] = []
        for special, run in groupby(stepwise, self._vocabulary.special_tokens.__contains__):
            tokens = list(run)
            joined += tokens if special else self._retokenizer.fewest_tokens(self._vocabulary.text_of(tokens))
        return joined if self._replay([tuple(joined)]) else stepwise

    def _replay(self, path: list[Move]) -> bool:
        self._guide.truncate(self._start)
        return all(map(self._take, path))

    def _allows(self, move: Move) -> bool:
        position = len(self._guide.tokens)
        taken = self._take(move)
        self._guide.truncate(position)
        return taken

    def _take(self, move: Move) -> bool:
        position = len(self._guide.tokens)
        taken = all(map(self._guide.accept, move))
        self._tries_left -= len(self._guide.tokens) - position + 1
        if not taken:
            self._guide.truncate(position)
        return taken
