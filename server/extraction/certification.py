"""The confidence above which values need no review, with a statistical bound on their precision.

A threshold is accepted only if a one-sided Clopper-Pearson test shows its precision. The values of one
document tend to go wrong together, so the test counts them at their effective number, as survey
statistics do (Korn and Graubard). Thresholds are tested in an order that is fixed before any label is
seen, from the surest down, and the fallback procedure shares the risk among them (Wiens).
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

RISK = 0.05
"""The chance that a certified threshold has less than its precision on new documents of the same kind."""
_STARTS = (0.1, 0.3, 0.6)
"""The points at which tests of a confidence threshold may start, as shares of the values, surest first."""


class Outcome(NamedTuple):
    """An extracted value that was scored against its label."""

    document: int
    confidence: float
    right: bool
    place: tuple[str | int, ...] = ()
    """The path of the extracted value in its record."""


@dataclass(frozen=True)
class Threshold:
    confidence: float
    passing: int
    """How many of the scored values have this threshold's confidence or more."""
    precision: float
    """The share of right values among those whose confidence reaches this threshold."""


@dataclass(frozen=True)
class _Candidate:
    threshold: Threshold
    effective: float
    """The effective sample size of the values above a threshold, given that a document's errors cluster."""
    documents: float
    """The effective sample size if each document's values were all right or all wrong.

    This size doesn't depend on the labels.
    """


def certify(outcomes: Sequence[Outcome], precision: float) -> Threshold | None:
    """Finds the lowest confidence threshold that is statistically shown to have a precision, if any."""
    candidates = list(_candidates(outcomes))
    starts = _starts(candidates, len(outcomes), precision)
    best, risk = None, 0.0
    for index, candidate in enumerate(candidates):
        risk += RISK / len(starts) * (index in starts)
        if risk and _p_value(candidate.threshold.precision, candidate.effective, precision) <= risk:
            best = candidate.threshold
        else:
            risk = 0
    return best


def why_uncertified(outcomes: Sequence[Outcome], precision: float) -> str:
    """What to tell a user for whom `certify` found no threshold."""
    if (needed := documents_needed(outcomes, precision)) is None:
        return f"No confidence gives a precision of {precision}: even the surest values are wrong too often."
    have = len({each.document for each in outcomes})
    return (
        f"{have} labelled documents are too few to certify a precision of {precision} at any confidence. "
        f"It would take about {needed} like them."
    )


def documents_needed(outcomes: Sequence[Outcome], precision: float) -> int | None:
    """Estimates how many labelled documents would certify a confidence threshold. None if no number would."""
    candidates, documents = list(_candidates(outcomes)), len({each.document for each in outcomes})
    useful = [each for each in candidates if each.threshold.passing >= _STARTS[0] * len(outcomes)]
    needed = documents
    while (needed := math.ceil(needed * 1.1)) <= max(100 * documents, 2000) and documents:
        for each in useful[:: max(len(useful) // 20, 1)]:
            effective = each.effective * needed / documents
            if _p_value(each.threshold.precision, effective, precision) <= RISK / len(_STARTS):
                return needed
    return None


def _candidates(outcomes: Sequence[Outcome]) -> Iterator[_Candidate]:
    """Yields a candidate threshold for each distinct confidence, the highest first."""
    sizes: Counter[int] = Counter()
    errors: Counter[int] = Counter()
    passing = wrong = size_squares = error_squares = products = 0
    ordered = sorted(outcomes, key=lambda each: -each.confidence)
    for confidence, tied in groupby(ordered, key=lambda each: each.confidence):
        for document, _, right, _ in tied:
            size, error = sizes[document], errors[document]
            sizes[document], errors[document] = size + 1, error + (not right)
            passing, wrong = passing + 1, wrong + (not right)
            size_squares += 2 * size + 1
            error_squares += errors[document] ** 2 - error**2
            products += sizes[document] * errors[document] - size * error
        # The design effect, as if there were one more document of the usual size that is all wrong:
        # a few errors that happened to come singly must not pass for independence.
        usual = size_squares / passing
        rate = wrong / passing
        spread = error_squares - 2 * rate * products + rate**2 * size_squares
        effect = (spread + usual**2) / (wrong * (1 - rate) + usual)
        effective = passing / min(max(effect, 1), usual)
        yield _Candidate(Threshold(confidence, passing, 1 - rate), effective, passing / usual)


def _starts(candidates: list[_Candidate], values: int, precision: float) -> set[int]:
    """Picks the confidence thresholds at which the sequences of significance tests start.

    The error rate is shared only among starts with enough documents to pass. With few, one start gets all.
    """
    starts = set()
    for share in _STARTS:
        index = next(
            (i for i, each in enumerate(candidates) if each.threshold.passing >= share * values), None
        )
        if index is not None and _p_value(1, candidates[index].documents, precision) <= RISK / len(_STARTS):
            starts.add(index)
    enough = (i for i, each in enumerate(candidates) if _p_value(1, each.documents, precision) <= RISK)
    return starts or {next(enough, len(candidates) - 1)}


def _p_value(observed: float, count: float, precision: float) -> float:
    """Returns the p-value of an `observed` precision on `count` values, if the true one is `precision`."""
    from scipy.special import betainc

    return float(betainc(observed * count, (1 - observed) * count + 1, precision)) if observed else 1.0
