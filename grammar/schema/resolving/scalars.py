"""Builds a resolved schema's number and string alternatives from the keywords that apply to them."""

import json
import math
from fractions import Fraction
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from llguidance import LLMatcher

from formwork.grammar.backends.llg import LIMITS
from formwork.grammar.schema.forms import Form, Impossible
from formwork.grammar.schema.reading.document import Blame
from formwork.grammar.schema.reading.formats import FORMATS
from formwork.grammar.schema.reading.patterns import any_string_but, translate
from formwork.grammar.schema.reading.values import Kinds
from formwork.grammar.schema.resolving.merge import Merge

MAX_EXACT = 2**53
"""The largest bound or constant that llguidance holds exactly, since it reads numbers as doubles."""
MAX_STEP_DECIMALS = 6
MAX_STEP_UNITS = 10_000
"""The largest `multipleOf` that is masked, in units of its last decimal place.

Each remainder needs a state.
"""
MAX_MIN_LENGTH = 100_000


class _Bound(NamedTuple):
    """A number's minimum or maximum. Both are kept as lower bounds: an upper one is negated."""

    value: Fraction
    exclusive: bool
    blame: Blame


def number_form(merge: Merge, kinds: Kinds) -> Form:
    whole = "fraction" not in kinds
    form = Form("number", {"type": "integer" if whole else "number"}, merge.unmasked(kinds))
    if "integer" not in kinds:
        form.unmasked += merge.blames("kinds")
    steps = [_exact(step) for step in merge.values("multipleOf")]
    step = _common_multiple(steps + [Fraction(1)] * whole)
    low, high = _tightest(merge, "Minimum", 1, step), _tightest(merge, "Maximum", -1, step)
    if low and high and (low.value, low.exclusive or high.exclusive) > (-high.value, False):
        what = "multiple" if steps else "integer" if whole else "number"
        raise Impossible(low.blame, f"leaves no {what} up to `{high.blame.keyword}`")
    for bound, name, sign in ((low, "Minimum", 1), (high, "Maximum", -1)):
        if bound and abs(bound.value) > MAX_EXACT:
            form.unmasked.append(bound.blame)
            if bound.value > 0:
                form.keywords[name.lower()] = sign * MAX_EXACT
        elif bound:
            form.keywords[f"exclusive{name}" if bound.exclusive else name.lower()] = _plain(
                sign * bound.value
            )
            form.rounds |= not whole
    if form.rounds and backend_verdict(json.dumps(form.keywords)) != "fits":
        form.keywords = {"type": "number"}
        form.unmasked += [bound.blame for bound in (low, high) if bound]
    if steps and step:
        _mask_multiples(form, step, merge.blames("multipleOf"))
    return form


def _tightest(merge: Merge, name: str, sign: int, step: Fraction | None) -> _Bound | None:
    bounds = [
        _Bound(sign * _exact(value), keyword != name.lower(), merge.graph.blame(atom, keyword))
        for keyword in (name.lower(), f"exclusive{name}")
        for atom, value in merge.each(keyword)
    ]
    bound = max(bounds, key=lambda bound: bound[:2], default=None)
    if bound is None or step is None:
        return bound
    count = math.floor(bound.value / step) + 1 if bound.exclusive else math.ceil(bound.value / step)
    return _Bound(count * step, False, bound.blame)


def _mask_multiples(form: Form, step: Fraction, blames: list[Blame]) -> None:
    units = [Fraction(1, 10**places) for places in range(MAX_STEP_DECIMALS + 1)]
    unit = next((unit for unit in units if step % unit == 0), None)
    if unit and step / unit <= MAX_STEP_UNITS:
        # llguidance wants all of a step's decimals, 7.50 for 0.25, so coarser steps give the short forms.
        coarser = sorted(filter(None, {_common_multiple([step, each]) for each in units}))
        stepped = form.keywords | {"anyOf": [{"multipleOf": _plain(each)} for each in coarser]}
        if backend_verdict(json.dumps(stepped)) == "fits":
            form.keywords = stepped
            form.rounds |= step.denominator > 1
            return
    form.unmasked += blames


def _common_multiple(steps: list[Fraction]) -> Fraction | None:
    if not steps:
        return None
    return Fraction(math.lcm(*(s.numerator for s in steps)), math.gcd(*(s.denominator for s in steps)))


def _exact(number: float) -> Fraction:
    """Converts a schema's number to the exact decimal that was written, and not the double nearest to it."""
    return Fraction(repr(number))


def _plain(number: Fraction) -> float:
    return int(number) if number.denominator == 1 else float(number)


def string_form(merge: Merge, quote: bool) -> Form:
    shortest, longest = merge.limits("Length")
    if shortest > MAX_MIN_LENGTH:
        raise merge.blames("minLength")[0].refusal(f"is more than {MAX_MIN_LENGTH:,}. Lower it.")
    lengths = {"minLength": shortest or None, "maxLength": longest}
    form = Form("string", {"type": "string"} | {name: n for name, n in lengths.items() if n is not None})
    form.unmasked = merge.unmasked({"string"})
    form.quoted_by = tuple(atom for atom, is_quote in merge.each("x-quote") if is_quote)
    form.is_quote = bool(form.quoted_by) or (quote and not merge.blames("x-quote", "format", "pattern"))
    for blame, masks, exact in _string_patterns(merge):
        narrowed = form.keywords | {"allOf": form.keywords.get("allOf", []) + [{"pattern": m} for m in masks]}
        # A format by itself is known to fit.
        is_trusted = blame.keyword == "format" and len(form.keywords) == 1
        verdict = "fits" if is_trusted or not masks else backend_verdict(json.dumps(narrowed))
        if verdict == "empty":
            raise Impossible(blame, "matches no string that the other keywords allow")
        if verdict == "fits" and masks:
            form.keywords = narrowed
        if verdict != "fits" or not exact:
            form.unmasked.append(blame)
    return form


def _string_patterns(merge: Merge) -> list[tuple[Blame, tuple[str, ...], bool]]:
    blame = merge.graph.blame
    found: list[tuple[Blame, tuple[str, ...], bool]] = []
    for atom, name in merge.each("format"):
        pattern, exact = FORMATS[name]
        found.append((blame(atom, "format"), (f"^(?:{pattern})$",) if pattern else (), exact))
    found += [(blame(atom, "pattern"), *translate(text)[1:]) for atom, text in merge.each("pattern")]
    return found + [(blame(atom), (any_string_but(strings),), True) for atom, strings in merge.each("except")]


@lru_cache(maxsize=256)
def backend_verdict(schema: str) -> Literal["fits", "empty", "unsupported"]:
    """Says whether llguidance can compile a small schema, finds it unsatisfiable, or doesn't support it."""
    error: Any = LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(schema), limits=LIMITS)
    return "fits" if not error else "empty" if "Unsatisfiable" in error else "unsupported"
