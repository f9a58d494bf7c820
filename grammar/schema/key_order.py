"""The order in which an object's keys may come, as a rule for llguidance's parametric grammars.

Such a rule carries 64 bits. Here they hold a count of the keys that keep their order, a count of
undeclared keys, and a flag for each key that may come at any point.
"""

from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

from formwork.grammar.constraints import KeyOrder
from formwork.grammar.schema.forms import ObjectForm

PARAMETER_BITS = 64


class Step(NamedTuple):
    condition: str
    """The condition on the Lark rule's parameter under which this key may come. Empty if there is none."""
    parameter: str
    """The value of the Lark rule's parameter after this key."""


def all_of(*conditions: str) -> str:
    return reduce(lambda a, b: f"and({a}, {b})" if a and b else a or b, conditions, "")


def is_reordered(form: ObjectForm, key_order: KeyOrder) -> bool:
    """Whether the keys can come in any order but the declared one."""
    movable = {"declared": 0, "auto": len(form.properties) - len(form.required), "any": len(form.properties)}
    return movable[key_order] > 0 and len(form.properties) + form.is_open > 1


class KeyTracker:
    def __init__(self, form: ObjectForm, key_order: KeyOrder, keys: list[str]) -> None:
        """Lays out the bits that track an object's keys.

        `keys` are the declared ones that can have a value.
        """
        self._key_order = key_order
        self._required = set(form.required)
        required = [key for key in keys if key in self._required]
        optional = [key for key in keys if key not in self._required]
        self._fewest = form.keywords.get("minProperties", len(keys)) - len(keys)
        self._most = form.keywords["maxProperties"] - len(keys) if "maxProperties" in form.keywords else None
        self._position_bits = len(keys).bit_length() or 1
        self._first_flag = self._position_bits + max(self._fewest, self._most or 0).bit_length()
        self._position = f"[0:{self._position_bits}]"
        self._undeclared = f"[{self._position_bits}:{self._first_flag}]"
        room = PARAMETER_BITS - self._first_flag
        moving = required[:room] if key_order == "any" else []
        self._ordered = keys if key_order == "declared" else required[len(moving) :]
        self._flagged = [] if key_order == "declared" else (moving + optional)[:room]
        self._required_flags = len(moving)
        self.unflagged = [] if key_order == "declared" else (moving + optional)[room:]
        """The optional keys of an object that the grammar has no bit left to track.

        A value check keeps them from repeating.
        """

    def declared(self) -> Iterator[tuple[str, Step]]:
        earliest = 0
        for index, key in enumerate(self._ordered):
            condition = all_of(f"ge({self._position}, {earliest})", f"le({self._position}, {index})")
            skips = self._key_order == "declared"
            yield key, Step(condition, str(index + 1) if skips else f"incr({self._position})")
            if key in self._required:
                earliest = index + 1
        for bit, key in enumerate(self._flagged, self._first_flag):
            yield key, Step(f"bit_clear({bit})", f"set_bit({bit})")
        for key in self.unflagged:
            yield key, Step("", "_")

    def undeclared(self) -> Step | None:
        if self._most == 0:
            return None
        condition = "" if self._key_order == "any" else self._has_required()
        if self._fewest or self._most:
            return Step(all_of(condition, self._has_room()), f"incr({self._undeclared})")
        return Step(condition, str(len(self._ordered)) if self._key_order == "declared" else "_")

    def may_close(self) -> str:
        return all_of(self._has_required(), f"ge({self._undeclared}, {self._fewest})" if self._fewest else "")

    def may_continue(self, is_open: bool) -> str:
        if self.unflagged or (is_open and self._most is None):
            return ""
        has_all = all_of(f"eq({self._position}, {len(self._ordered)})", self._has_flags(len(self._flagged)))
        return f"or(not({has_all}), {self._has_room()})" if is_open and self._most else f"not({has_all})"

    def _has_required(self) -> str:
        last = max((n for n, key in enumerate(self._ordered, 1) if key in self._required), default=0)
        return all_of(f"ge({self._position}, {last})", self._has_flags(self._required_flags))

    def _has_flags(self, count: int) -> str:
        return f"is_ones([{self._first_flag}:{self._first_flag + count}])" if count else ""

    def _has_room(self) -> str:
        return f"lt({self._undeclared}, {self._most})" if self._most else ""
