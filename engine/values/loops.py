"""The repair that closes a JSON array or object in which the model is stuck repeating itself.

That is an array's items, or the values of the keys that an object doesn't declare. Only the reply decides
whether a cycle is ended. The source is consulted afterwards, for how much of it to keep.
"""

import json
import re
from typing import NamedTuple

from formwork.engine.values.policy import Replace, Reply, ValuePolicy
from formwork.grammar.json.cursor import JsonCursor
from formwork.grammar.json.frames import NOTHING_HELD, Frame, Member
from formwork.grammar.protocols import Intervention
from formwork.grammar.schema.forms import ArrayForm, ObjectForm

MAX_PERIOD = 8
RUNAWAY_CYCLES, RUNAWAY_BYTES = 100, 4096
"""The repeats and bytes past which a repetition loop in a JSON reply is ended, before the token limit."""
MIN_CYCLES, MIN_BYTES = 3, 64
"""The repeats and bytes past which a repetition loop that fills half a reply is ended at the token limit."""

_STRING = re.compile(rb'("(?>(?:[^"\\]|\\.)*)")(:?)')
_NO_RUNS = ((0, 0),) * MAX_PERIOD

Runs = tuple[tuple[int, int], ...]
"""For each cycle length from 1: how many JSON items in a row are repeats, and the first one's offset."""


class _Cycle(NamedTuple):
    period: int
    repeats: int
    """How many members of a looping JSON array or object repeat the cycle's first `period` members."""
    start: int
    """The offset in the reply of the comma before a repetition loop's first repeated item."""


class LoopEnding(ValuePolicy):
    def __init__(self, reply: Reply) -> None:
        super().__init__(reply)
        self._runs: dict[int, tuple[Member, Runs]] = {}
        """The cached repetition counts at each JSON item or member, by the offset of its separator."""
        self._ended: set[tuple[int | None, str]] = set()

    def is_idle(self) -> bool:
        return len(self.reply.text) < RUNAWAY_BYTES and not self.reply.is_at_limit

    def held(self, cursor: JsonCursor) -> int:
        held, frame = NOTHING_HELD, cursor.scan.frame
        while frame.parent:
            if _may_cycle(frame):
                held = min([held, *(cycle.start for cycle in self._cycles(frame))])
            frame = frame.parent
        return held

    def review(self, cursor: JsonCursor) -> Replace | None:
        if self.is_idle():
            return None
        reply = self.reply
        is_at_limit, length = reply.is_at_limit, len(reply.text)
        # Outermost first, since an inner cycle may be just a part of each of its items.
        for frame in reversed(list(cursor.scan.frame.outwards())):
            if not (frame.last and _may_cycle(frame)) or (
                frame.last.end < reply.offsets[-2] and not is_at_limit
            ):
                continue
            for cycle in self._cycles(frame):
                count, size = cycle.repeats // cycle.period, length - cycle.start
                has_run_away = count >= RUNAWAY_CYCLES and size >= RUNAWAY_BYTES
                fills_limit = is_at_limit and count >= MIN_CYCLES and size >= max(MIN_BYTES, length // 2)
                if has_run_away or fills_limit:
                    return self._end(cursor, frame, cycle)
        return None

    def _cycles(self, frame: Frame) -> list[_Cycle]:
        """Returns the repetition loops that a JSON container's last members follow or may be starting."""
        assert frame.last
        text, runs = self.reply.text, self._runs_of(frame)
        if not frame.is_array or frame.has_value:
            return [_Cycle(period, *run) for period, run in enumerate(runs, 1) if run[0]]
        written, cycles = text[frame.separator + 1 :].lstrip(), []
        expected: Member | None = frame.last
        for period, (repeats, start) in enumerate(runs, 1):
            if expected is None:
                break
            if text.startswith(written, expected.start, expected.end):
                cycles.append(_Cycle(period, repeats, start if repeats else frame.separator))
            expected = expected.previous
        return cycles

    def _runs_of(self, frame: Frame) -> Runs:
        """Returns how many of a JSON container's last members are repeats, for each length of cycle."""
        member, unseen, runs = frame.last, [], _NO_RUNS
        while member:
            if (known := self._runs.get(member.separator)) and known[0] is member:
                runs = known[1]
                break
            unseen.append(member)
            member = member.previous
        for index, member in enumerate(reversed(unseen), frame.members - len(unseen)):
            runs = self._runs_after(runs, member) if self._is_spare(frame, member, index) else _NO_RUNS
            self._runs[member.separator] = member, runs
        return runs

    def _runs_after(self, before: Runs, member: Member) -> Runs:
        text, earlier, runs = self.reply.text, member.previous, []
        value = text[member.start : member.end]
        for repeats, start in before:
            is_repeat = earlier and text[earlier.start : earlier.end] == value
            runs.append((repeats + 1, start if repeats else member.separator) if is_repeat else (0, 0))
            earlier = earlier and earlier.previous
        return tuple(runs)

    def _is_spare(self, frame: Frame, member: Member, index: int) -> bool:
        """Whether the schema would let a JSON array or object end before this member."""
        form = frame.forms[0]
        if not isinstance(form, ObjectForm):
            return index >= min(max(f.fewest, len(f.prefix)) for f in frame.forms if isinstance(f, ArrayForm))
        key = json.loads(self.reply.text[member.separator : member.start].strip(b",: \t\r\n"))
        return index >= max(len(form.properties), form.fewest) and key not in form.properties

    def _end(self, cursor: JsonCursor, frame: Frame, cycle: _Cycle) -> Replace | None:
        members, member = [], frame.last
        while member and member.separator >= cycle.start:
            members.append(member)
            member = member.previous
        copies = self._copies_in_source(cursor, members[: cycle.period]) if frame.is_array else 0
        kept = cycle.period * (copies - 1 if copies else cycle.repeats // cycle.period // 2)
        key = cursor.call, frame.pointer
        if kept >= cycle.repeats or key in self._ended:
            return None
        self._ended.add(key)
        ended = Intervention(frame.pointer, "loop_ended", call=cursor.call)
        # After a member, whitespace can lead only to the closing bracket.
        return Replace(
            members[-1 - kept].separator, [b"]" if frame.is_array else b"}", b" ", b"\n"], key, ended
        )

    def _copies_in_source(self, cursor: JsonCursor, items: list[Member]) -> int:
        """Counts how often a repeated JSON item's strings occur in the source, and returns the highest."""
        if (passages := cursor.scan.passages) is None:
            return 0
        listed = passages.memo(LoopEnding, lambda: {text for slot in cursor.slots for text in slot.listed})
        found = (_STRING.findall(bytes(self.reply.text[item.start : item.end])) for item in items)
        strings = {string for each in found for string, colon in each if not colon and string not in listed}
        return max((passages.count(string[1:-1]) for string in strings - {b'""'}), default=0)


def _may_cycle(frame: Frame) -> bool:
    """Whether a JSON container could be repeating itself: an array, or an object with undeclared keys."""
    if frame.last is None or not frame.forms:
        return False
    form = frame.forms[0]
    return not isinstance(form, ObjectForm) or 0 < len(form.properties) < frame.members
