"""Makes a constrained reply end validly within its token limit (`on_length: "close"`).

It keeps fallbacks: positions from which it has found, and tried, an ending that fits. The model
writes freely, so a reply that ends in time is never changed. One that reaches the limit goes back
to the last position with an ending that fits, and from there the masks allow that ending alone.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from formwork.grammar.errors import ConstraintRefused, ConstraintUnmet
from formwork.grammar.guides.layout import VALUE_STARTS
from formwork.grammar.guides.matching import MatcherGuide
from formwork.grammar.protocols import Bitmask, ForcedRun, Intervention, Transcript, Value
from formwork.grammar.vocabulary.tokens import mask_of

FindEnding = Callable[[MatcherGuide, int], list[int] | None]
"""A function that finds a few tokens that validly complete a reply, the stop token included.

It leaves the guide where it was, and works harder while its best is longer than the given number of tokens.
"""

MIN_STRIDE = 16
ANY_LENGTH = 1 << 30
_STARTS_VALUE = {bytes([byte]) for byte in VALUE_STARTS}


class Fallback(NamedTuple):
    position: int
    ending: list[int]


class ClosingGuide:
    def __init__(self, guide: MatcherGuide, limit: int, find_ending: FindEnding) -> None:
        """Wraps a fresh guide. Releases it and raises if no valid reply fits the token limit."""
        self._guide = guide
        self._limit = limit
        self._find_ending = find_ending
        self._stop_tokens = guide.backends.vocabulary.stop_tokens
        self._closing: Fallback | None = None
        self._closed: tuple[Intervention, ...] = ()
        try:
            self._fallbacks = [self._first_fallback()]
        except BaseException:
            guide.release()
            raise

    @property
    def cut_short(self) -> bool:
        return self._closing is not None

    @property
    def settled(self) -> int:
        if self._closing or self._guide.has_stopped:
            return self._position
        bound = self._guide.settled
        return next(point.position for point in reversed(self._fallbacks) if point.position <= bound)

    @property
    def transcript(self) -> Transcript | None:
        return self._guide.transcript

    @property
    def interventions(self) -> tuple[Intervention, ...]:
        return self._closed

    def value(self) -> Value | None:
        return None if self._closing else self._guide.value()

    def draft(self) -> bytes:
        return b"" if self._closing else self._guide.draft()

    def fill_mask(self, mask: Bitmask) -> None:
        if (ending := self._rest_of_ending()) is None:
            self._guide.fill_mask(mask)
        else:
            mask[:] = mask_of(ending[:1], len(mask))

    def plain_tokens(self) -> Bitmask | None:
        return None

    def known_mask(self) -> Bitmask | None:
        return self._guide.known_mask() if self._rest_of_ending() is None else None

    def accept(self, token: int) -> bool:
        if (ending := self._rest_of_ending()) is not None:
            return ending[:1] == [token] and self._guide.accept(token)
        if (self._at_limit and token not in self._stop_tokens) or not self._guide.accept(token):
            return False
        if self._fallback_due and not self._guide.has_stopped and (fallback := self._fallback()):
            self._fallbacks.append(fallback)
        return True

    def recover(self, refused: int | None) -> int:
        if self._closing:
            raise ConstraintUnmet("The reply could not be ended within its token limit.")
        if self._at_limit:
            self._closing = self._last_chance()
            self._closed = tuple(dict.fromkeys(self._values_in(self._closing)))
            position = self._closing.position
        else:
            position = self._guide.recover(refused)
        self.truncate(position)
        return position

    def truncate(self, position: int) -> None:
        self._guide.truncate(position)
        while self._fallbacks[-1].position > position:
            self._fallbacks.pop()

    def forced_run(self) -> ForcedRun:
        if (ending := self._rest_of_ending()) is not None:
            return ForcedRun(ending)
        run = self._guide.forced_run()
        room = self._limit - self._position - (not run.tokens or run.tokens[-1] not in self._stop_tokens)
        return run if len(run.tokens) <= room else ForcedRun(run.tokens[: self._limit - self._position - 1])

    def release(self) -> None:
        self._guide.release()

    @property
    def _position(self) -> int:
        return len(self._guide.tokens)

    @property
    def _at_limit(self) -> bool:
        """Whether the reply's token limit leaves room only for the stop token."""
        return self._position >= self._limit - 1

    @property
    def _fallback_due(self) -> bool:
        """Whether it is time to search again for a valid ending that fits the reply's token limit.

        Less often where endings are long, and half as often after each search that fails.
        """
        last = self._fallbacks[-1]
        strides, rest = divmod(self._position - last.position, max(MIN_STRIDE, len(last.ending) // 4))
        return rest == 0 and strides.bit_count() == 1

    def _rest_of_ending(self) -> list[int] | None:
        if self._closing is None:
            return None
        return self._closing.ending[self._position - self._closing.position :]

    def _first_fallback(self) -> Fallback:
        ending = self._find_ending(self._guide, self._limit)
        if ending is None:
            raise ConstraintRefused(
                '`on_length: "close"` can\'t be guaranteed: no short text that meets this constraint was '
                "found. Simplify its patterns and value checks, or leave `on_length` out."
            )
        if len(ending) > self._limit:
            raise ConstraintRefused(
                f'`on_length: "close"` needs {len(ending)} tokens for the shortest valid reply that was '
                f"found, and the limit is {self._limit}. Raise the limit."
            )
        return Fallback(0, ending)

    def _fallback(self) -> Fallback | None:
        ending = self._find_ending(self._guide, ANY_LENGTH)
        if ending is None or self._position + len(ending) > self._limit:
            return None
        return Fallback(self._position, ending)

    def _last_chance(self) -> Fallback:
        """Bisects for the reply's last position from which a valid ending fits the token limit."""
        written = list(self._guide.tokens)
        best, too_late = self._fallbacks[-1], self._position + 1
        while too_late - best.position > 1:
            self._move_to((best.position + too_late) // 2, written)
            if fallback := self._fallback():
                best = fallback
            else:
                too_late = self._position
        self._move_to(best.position, written)
        return best

    def _values_in(self, closing: Fallback) -> Iterator[Intervention]:
        """Reports the JSON value that a forced early ending cuts off, and each one that it makes up.

        It advances the guide.
        """
        guide, backends = self._guide, self._guide.backends
        cursor = guide.cursor()
        yield (
            Intervention(cursor.pointer, "closed", call=cursor.call) if cursor else Intervention("", "closed")
        )
        for token in closing.ending:
            is_special = token in backends.vocabulary.special_tokens
            # Byte by byte, since one token can hold a whole value.
            piece = backends.vocabulary.pieces[token]
            for step in (
                [token] if is_special else [backends.tokens.of_byte.get(byte, token) for byte in piece]
            ):
                value = guide.value()
                if value and backends.vocabulary.pieces[step] in _STARTS_VALUE:
                    yield Intervention(value.pointer, "closed", call=value.call)
                if not guide.accept(step):
                    return

    def _move_to(self, position: int, written: list[int]) -> None:
        self._guide.truncate(position)
        for token in written[self._position : position]:
            if not self._guide.accept(token):
                raise ConstraintUnmet("The reply could not be ended within its token limit.")
