"""What a tuned adapter's calibration reads: a few numbers for each value, from the reply's logprobs.

Stored calibrations weigh them by name, so a name must keep its meaning in every later release.
"""

import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

from formwork.grammar.pointers import child_pointer

ALTERNATIVES = 5
"""How many top logprobs the calibration needs for each token of a reply."""
PRIOR = "prior"
"""The name of the calibration feature that holds the adapter's own probability of a value, as log-odds."""
_LIMIT = 1e-4
"""How far a probability is kept from 0 and 1, so that its log-odds are finite."""
_KEY = re.compile(rb'[{,]"([^"\\]*)\Z')
_KEY_BYTES = 200

Signals = dict[str, float]


class Step(NamedTuple):
    """One generated token of a tuned adapter's reply, with its logprob and its top alternatives."""

    piece: bytes
    logprob: float
    alternatives: Sequence[tuple[bytes, float]]


@dataclass
class _Unit:
    """A part of a JSON reply that gets one confidence: an object member's value, or a whole list item."""

    pointer: str
    start: int
    end: int
    key: float = 0
    """The logprob of the JSON key and punctuation that come before a value."""
    value: float = 0


@dataclass
class ReplySignals:
    """Computes the calibration's inputs for each value and null of a tuned adapter's reply."""

    written: str
    steps: Sequence[Step]
    _units: dict[str, _Unit] = field(init=False)
    _rival_keys: list[tuple[bytes, float]] = field(init=False, default_factory=list)
    """The prefixes of JSON keys among the top alternative tokens, with their probabilities."""

    def __post_init__(self) -> None:
        text = self.written.encode()
        units = [*_units(self.written), _Unit("end", len(text), len(text) + 1)]
        index = offset = 0
        for step in self.steps:
            while units[index].end <= offset:
                index += 1
            unit, own = units[index], step.logprob
            # A token such as `",` ends one value, and also decides whether another follows.
            if offset + len(step.piece) > unit.end:
                own = _logprob_of_start(step, step.piece[: unit.end - offset])
                units[index + 1].key += step.logprob - own
            if offset + len(step.piece) > unit.start + (text[unit.start : unit.start + 1] == b'"'):
                unit.value += own
            else:
                unit.key += own
                self._note_rival_keys(text[max(offset - _KEY_BYTES, 0) : offset], step)
            offset += len(step.piece)
        self._end = units.pop().key
        self._units = {unit.pointer: unit for unit in units}
        self._whole = sum(step.logprob for step in self.steps)

    def unit_of(self, pointer: str) -> str | None:
        """Returns the JSON pointer of the member or list item that holds a scalar.

        None for an omitted null.
        """
        steps = pointer.split("/")
        starts = ("/".join(steps[:count]) for count in range(1, len(steps) + 1))
        return next((start for start in starts if start in self._units), None)

    def of_value(self, pointer: str, in_source: float) -> Signals:
        unit = self._units[pointer]
        others = (self._whole - unit.key - unit.value) / len(self._units)
        return {
            PRIOR: log_odds(math.exp(unit.key + unit.value)),
            "value": log_odds(math.exp(unit.value)),
            "others": log_odds(math.exp(others)),
            "in_source": in_source,
            f"field {re.sub(r'/[0-9]+$', '', pointer)}": 1,
        }

    def of_null(self, pointer: str) -> Signals:
        key = json.dumps(pointer.rpartition("/")[2], ensure_ascii=False)[1:].encode()
        rival = sum(share for start, share in self._rival_keys if key.startswith(start))
        own = self._units[pointer].value if pointer in self._units else 0
        return {
            PRIOR: log_odds((1 - rival) * math.exp(own + self._end / 2)),
            "reply": log_odds(math.exp(self._whole)),
            f"field {pointer}": 1,
        }

    def _note_rival_keys(self, before: bytes, step: Step) -> None:
        if key := _KEY.search(before):
            others = (each for each in step.alternatives if each[0] != step.piece)
            self._rival_keys += (
                (key[1] + piece.partition(b":")[0], math.exp(logprob)) for piece, logprob in others
            )


def choice_signals(probabilities: Sequence[float]) -> Signals:
    """Returns the calibration's features for the likeliest class of a classifier."""
    *_, second, first = sorted([0, *probabilities])
    return {PRIOR: log_odds(first), "margin": log_odds(first / (first + second))}


def log_odds(probability: float) -> float:
    bounded = min(max(probability, _LIMIT), 1 - _LIMIT)
    return round(math.log(bounded / (1 - bounded)), 4)


def _logprob_of_start(step: Step, start: bytes) -> float:
    agreeing = sum(math.exp(logprob) for piece, logprob in step.alternatives if piece.startswith(start))
    return min(math.log(agreeing), 0) if agreeing > math.exp(step.logprob) else step.logprob


def _units(written: str) -> list[_Unit]:
    """Finds the member values and list items of compact JSON, in order, with their offsets in bytes."""
    decoder = json.JSONDecoder(parse_int=str)

    def walk(start: int, pointer: str) -> Iterator[Any]:
        opening, end = written[start], decoder.raw_decode(written, start)[1]
        if opening not in "[{":
            yield pointer, start, end
            return
        at, index = start + 1, 0
        while at < end - 1:
            name, after = decoder.raw_decode(written, at)
            if opening == "{":
                yield from walk(after + 1, child_pointer(pointer, name))
                after = decoder.raw_decode(written, after + 1)[1]
            else:
                yield child_pointer(pointer, index), at, after
            at, index = after + 1, index + 1

    found = list(walk(0, ""))
    in_bytes = {0: 0}
    for before, offset in pairwise([0, *(offset for _, *span in found for offset in span)]):
        in_bytes[offset] = in_bytes[before] + len(written[before:offset].encode())
    return [_Unit(pointer, in_bytes[start], in_bytes[end]) for pointer, start, end in found]
